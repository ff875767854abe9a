"""The rewards of the three roles."""

from collections.abc import Sequence
from statistics import mean


def constructor_reward(task_accuracy: float) -> float:
    """Rewards a task the more the harder it is, so long as one solution matches (Eq. 5)."""
    return 1 - task_accuracy if task_accuracy > 0 else 0.0


def soft_rewards(answered: Sequence[bool], scores: Sequence[float | None]) -> list[float]:
    """Returns v, the reviewer's score, for each solution of a task.

    A solution without an answer gets 0. One whose score is unreadable gets the mean score of those with an answer.
    """
    pairs = list(zip(answered, scores, strict=True))
    readable = [score for has_answer, score in pairs if has_answer and score is not None]
    # `mean` is exact, unlike a floating-point mean, which could give a group of equal rewards a spread.
    stand_in = mean(readable) if readable else 0.0
    soft = []
    for has_answer, score in pairs:
        if not has_answer:
            soft.append(0.0)
        elif score is None:
            soft.append(stand_in)
        else:
            soft.append(score)
    return soft


def solver_reward(match: bool, soft_reward: float, score_weight: float) -> float:
    """Adds the weighted soft reward to the exact match (Eq. 8, with λ1 as `score_weight`)."""
    return match + score_weight * soft_reward


def reviewer_reward(match: bool, score: float | None) -> float:
    """Pays for a score above one half on a solution that matches, and for any other score on one that does not."""
    return float(score is not None and (score > 0.5) == match)
