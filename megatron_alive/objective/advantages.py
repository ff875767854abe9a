"""Group-relative advantages."""

from collections.abc import Sequence
from statistics import fmean, stdev

STD_EPSILON = 1e-6


def advantages(rewards: Sequence[float], divide_by_deviation: bool = True, has_floor: bool = False) -> list[float]:
    """Returns one group's advantages (Eq. 9). Equal rewards give exactly 0, which rounding in the mean would not.

    The floor is the deviation of a group with a single match. It leaves the advantages of matches as they are, and
    keeps a small difference in rewards from being scaled up to one.
    """
    if min(rewards) == max(rewards):
        return [0.0] * len(rewards)
    mean = fmean(rewards)
    floor = len(rewards) ** -0.5 if has_floor else 0.0
    spread = max(stdev(rewards), floor) + STD_EPSILON if divide_by_deviation else 1.0
    return [(reward - mean) / spread for reward in rewards]
