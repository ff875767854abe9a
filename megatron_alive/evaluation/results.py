"""Turns answers into scores with their intervals, and those into the table of `alive eval`."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from megatron_alive.base.intervals import accuracy, in_words, paired_difference
from megatron_alive.base.terminal import text_table
from megatron_alive.evaluation.benchmarks import BENCHMARKS
from megatron_alive.evaluation.folder import BASE, MODEL
from megatron_alive.evaluation.self_correction import self_correction, self_correction_in_words

Answer = dict[str, Any]  # a line of a file of answers
CHANGE = "{mean:+.1%} ({low:+.1%} to {high:+.1%})"
FEWEST_ANSWERED = 20  # questions; on fewer, no difference is given


def summarise(answers: Sequence[Answer]) -> dict[str, Any]:
    """Returns the accuracy with its 95% interval, and how often an answer failed in each way."""
    mean, low, high = accuracy([answer["correct"] for answer in answers], [answer["group"] for answer in answers])
    questions = len(_question_scores(answers))
    return {
        "accuracy": mean,
        "low": low,
        "high": high,
        "questions": questions,
        "samples": len(answers) // questions,
        "cut_off": fmean(answer["cut_off"] for answer in answers),
        "too_long": fmean(answer["too_long"] for answer in answers),
        "unanswered": fmean(answer["answer"] is None for answer in answers),
        **({"self_correction": self_correction(answers)} if "second" in answers[0] else {}),
    }


def _question_scores(answers: Sequence[Answer]) -> list[float]:
    """Returns the fraction of each question's samples that are right, in the order of the questions' ids."""
    verdicts = defaultdict(list)
    for answer in answers:
        verdicts[answer["id"]].append(answer["correct"])
    return [fmean(verdicts[question]) for question in sorted(verdicts)]


def results(answers: dict[str, dict[str, list[Answer]]]) -> dict[str, dict[str, Any]]:
    """Summarises answers that are given by role and then by benchmark.

    Each benchmark gets the summary of `model` and, if there is a `base`, that one's and their differences too.
    """
    summary = {}
    for name in answers[MODEL]:
        result = {role: summarise(answers[role][name]) for role in answers}
        if BASE in answers:
            result["difference"] = difference(answers[BASE][name], answers[MODEL][name])
            result["both_answered"] = both_answered(answers[BASE][name], answers[MODEL][name])
        summary[name] = result
    return summary


def difference(before: Sequence[Answer], after: Sequence[Answer]) -> dict[str, float]:
    """Returns the change in accuracy between two models' answers to the same questions, with its paired interval."""
    groups = {answer["id"]: answer["group"] for answer in after}
    in_order = [groups[question] for question in sorted(groups)]
    mean, low, high = paired_difference(_question_scores(before), _question_scores(after), in_order)
    return {"mean": mean, "low": low, "high": high}


def both_answered(before: Sequence[Answer], after: Sequence[Answer]) -> dict[str, Any]:
    """Returns the number of questions to which both models gave an answer, and the difference on those alone.

    A question's score is here the share that is right among its samples that have an answer. A model that only states
    its answers more often then gains nothing. With too few questions, the difference and its interval are None.
    """
    before, after = ([answer for answer in own if answer["answer"] is not None] for own in (before, after))
    shared = {answer["id"] for answer in before} & {answer["id"] for answer in after}
    if len(shared) < FEWEST_ANSWERED:
        return {"questions": len(shared), "mean": None, "low": None, "high": None}
    before, after = ([answer for answer in own if answer["id"] in shared] for own in (before, after))
    return {"questions": len(shared), **difference(before, after)}


def both_answered_in_words(change: dict[str, Any]) -> str:
    questions = f"{change['questions']:,} question{'' if change['questions'] == 1 else 's'}"
    return f"too few: {questions}" if change["mean"] is None else f"{CHANGE.format(**change)} on {questions}"


def table(summary: dict[str, dict[str, Any]]) -> str:
    """Formats what `results` returned, with a last row of means if there are several benchmarks."""
    rows = [_benchmark_row(name, result) for name, result in summary.items()]
    if len(rows) > 1:
        rows.append(_mean_row(list(summary.values())))
    return text_table(rows)


def _roles(result: dict[str, Any]) -> list[str]:
    return [role for role in (BASE, MODEL) if role in result]


def _benchmark_row(name: str, result: dict[str, Any]) -> dict[str, str]:
    if name in BENCHMARKS and BENCHMARKS[name].figure:
        name = f"{name} ({BENCHMARKS[name].figure})"
    if any(result[role].get("held_out") is False for role in _roles(result)):
        name = f"{name} (NOT held out)"
    row = {"benchmark": name, "questions": f"{result[MODEL]['questions']:,}"}
    for role in _roles(result):
        row[role] = in_words(result[role])
    if "difference" in result:
        row["difference"] = CHANGE.format(**result["difference"])
    if "both_answered" in result:
        row["where both answered"] = both_answered_in_words(result["both_answered"])
    for rate in ("cut_off", "unanswered", "too_long"):
        row[rate.replace("_", " ")] = " / ".join(f"{result[role][rate]:.0%}" for role in _roles(result))
    if "self_correction" in result[MODEL]:
        rates = [result[role]["self_correction"] for role in _roles(result)]
        row["self-correction"] = " / ".join(map(self_correction_in_words, rates))
    return row


def _mean_row(benchmarks: list[dict[str, Any]]) -> dict[str, str]:
    row = {"benchmark": "mean"}
    for role in _roles(benchmarks[0]):
        row[role] = f"{fmean(result[role]['accuracy'] for result in benchmarks):.1%}"
    for key, column in (("difference", "difference"), ("both_answered", "where both answered")):
        if all(key in result and result[key]["mean"] is not None for result in benchmarks):
            row[column] = _mean_change([result[key] for result in benchmarks])
    return row


def _mean_change(changes: list[dict[str, Any]]) -> str:
    mean = fmean(change["mean"] for change in changes)
    # The benchmarks are independent, so their errors add in squares.
    half_width = math.hypot(*(change["high"] - change["low"] for change in changes)) / 2 / len(changes)
    return CHANGE.format(mean=mean, low=mean - half_width, high=mean + half_width)
