"""The numbers that describe a step's self-play."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from megatron_alive.selfplay.episode import Episode
from megatron_alive.selfplay.masking import Invalid, Masked

COLLAPSED_SHARE = 0.75


def selfplay_metrics(episodes: Sequence[Episode]) -> dict[str, float | None]:
    """A mean over nothing is None."""
    tasks = [task for episode in episodes for task in episode.tasks]
    solutions = [solution for task in tasks for solution in task.solutions]
    attempts = [solution.attempt for solution in solutions]
    outputs = {
        "constructor": [task.output for task in tasks],
        "solver": [attempt.output for attempt in attempts],
        "reviewer": [attempt.review for attempt in attempts if attempt.review],
    }
    everything = [output for role in outputs.values() for output in role]
    policy = outputs["constructor"] + outputs["solver"]
    queries = [[t.masked.query for t in episode.tasks if isinstance(t.masked, Masked)] for episode in episodes]
    return {
        "reward/constructor": _mean(task.reward for task in tasks),
        "reward/solver": _mean(solution.reward for solution in solutions),
        "accuracy": _mean(attempt.match for attempt in attempts),
        "review_score": _mean(attempt.score for attempt in attempts if attempt.score is not None),
        # From the sampler: the trainer skips groups of equal outputs, which are just where entropy has collapsed.
        "entropy": -sum(float(output.logprobs.sum()) for output in policy) / sum(len(output.ids) for output in policy),
        "rate/invalid": _mean(isinstance(task.masked, Invalid) for task in tasks),
        **{f"rate/invalid/{reason}": _mean(task.masked is reason for task in tasks) for reason in Invalid},
        # Solved sometimes but not always: only these reward the constructor.
        "rate/usable": _mean(task.reward > 0 for task in tasks),
        "rate/duplicate": _mean(query in group[:i] for group in queries for i, query in enumerate(group)),
        "rate/cut_off": _mean(output.cut_off for output in everything),
        **{f"rate/cut_off/{role}": _mean(output.cut_off for output in group) for role, group in outputs.items()},
        "rate/unanswered": _mean(attempt.answer is None for attempt in attempts),
        "rate/unreadable": _mean(attempt.score is None for attempt in attempts),
        "rate/overlong": _mean(
            a.review is None or (a.score is not None and a.fcp_prompt_ids is None) for a in attempts
        ),
        "tokens/prompt": sum(len(output.prompt_ids) for output in everything),
        "tokens/generated": sum(len(output.ids) for output in everything),
    }


def selfplay_warnings(metrics: dict[str, float | None]) -> list[str]:
    warnings = []
    if (duplicates := metrics.get("rate/duplicate") or 0) >= COLLAPSED_SHARE:
        warnings.append(
            f"{duplicates:.0%} of the tasks repeat another of their document: the constructor may be collapsing."
        )
    if metrics.get("rate/invalid") == 1:
        warnings.append(
            "No task was valid. Read this step's episodes, and check the constructor's template and pattern."
        )
    return warnings


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None
