"""The rewards of the two roles that get one."""

from collections.abc import Sequence
from statistics import fmean, mean


def accuracy(matches: Sequence[bool]) -> float:
    """Eq. 4."""
    return fmean(matches)


def constructor_reward(task_accuracy: float) -> float:
    """Eq. 5: the harder the better, so long as one solution matches."""
    return 1 - task_accuracy if task_accuracy > 0 else 0.0


def soft_rewards(answered: Sequence[bool], scores: Sequence[float | None]) -> list[float]:
    """v for each solution of a task: 0 without an answer, and the answered ones' mean where a score is unreadable."""
    pairs = list(zip(answered, scores, strict=True))
    readable = [score for has_answer, score in pairs if has_answer and score is not None]
    # Exact, unlike a floating-point mean, which could give a group of equal rewards a spread.
    stand_in = mean(readable) if readable else 0.0
    return [(stand_in if score is None else score) if has_answer else 0.0 for has_answer, score in pairs]


def solver_reward(match: bool, soft_reward: float, score_weight: float) -> float:
    """Eq. 8, with λ1 as `score_weight`."""
    return match + score_weight * soft_reward
