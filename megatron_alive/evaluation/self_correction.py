"""Self-correction: the model reviews its own answer without the reference, and then answers again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from megatron_alive.base.intervals import paired_difference
from megatron_alive.evaluation.eval_set import Correcting, EvalSet, Question
from megatron_alive.objective.samples import Ids
from megatron_alive.selfplay.prompts import Prompts


@dataclass(frozen=True)
class Asking:
    """How an eval set puts its questions."""

    message: Callable[[Question], str]  # all that the model was asked
    again: Callable[[Question, Mapping[str, str]], Ids]  # the prompt with the fields of `prompts.retry_hint`


def with_self_correction(eval_set: EvalSet, prompts: Prompts, asking: Asking) -> EvalSet:
    """Returns the set, with each answer to be reviewed and tried again."""
    config, blind = prompts.config, prompts.for_self_review

    def review_prompt(question: Question, solution: str) -> Ids:
        return blind.build("reviewer", question=asking.message(question), solution=solution)

    def second_prompt(question: Question, solution: str, critique: str) -> Ids:
        return asking.again(question, {"solution": solution, "critique": critique})

    correcting = Correcting(
        review_prompt=review_prompt,
        review_tokens=config.reviewer.max_tokens,
        review_stop=() if prompts.chat else config.reviewer.stop,
        decode_review=lambda ids: blind.read("reviewer", ids),
        second_prompt=second_prompt,
        template_tokens=len(blind.build("reviewer", question="", solution=""))
        + len(prompts.tokenizer.encode(config.retry_hint)),
    )
    stated = {"review": config.self_review, "max_tokens": config.reviewer.max_tokens, "again": config.retry_hint}
    stated |= {"stop": correcting.review_stop} if correcting.review_stop else {}
    return replace(eval_set, correcting=correcting, protocol=eval_set.protocol | {"self_correction": stated})


def self_correction(answers: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Returns the shares of wrong answers that became right and of right ones that became wrong, and the net change.

    An answer whose review or second attempt had no room in the context is left out.
    """
    tried = [answer for answer in answers if answer["second"]]
    after_wrong = [answer["second"]["correct"] for answer in tried if not answer["correct"]]
    after_right = [answer["second"]["correct"] for answer in tried if answer["correct"]]
    change = None
    if tried:
        before, after = [own["correct"] for own in tried], [own["second"]["correct"] for own in tried]
        mean, low, high = paired_difference(before, after, [answer["group"] for answer in tried])
        change = {"mean": mean, "low": low, "high": high}
    return {
        "wrong": len(after_wrong),
        "fixed": fmean(after_wrong) if after_wrong else None,
        "right": len(after_right),
        "broken": 1 - fmean(after_right) if after_right else None,
        "change": change,
    }


def self_correction_in_words(rates: dict[str, Any]) -> str:
    """Formats what `self_correction` returned."""
    fixed, broken = (round((rates[share] or 0) * rates[of]) for share, of in (("fixed", "wrong"), ("broken", "right")))
    return f"fixes {fixed:,} of {rates['wrong']:,}, breaks {broken:,} of {rates['right']:,}"
