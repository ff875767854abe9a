"""Group-relative advantages."""

from collections.abc import Sequence
from statistics import fmean, stdev

STD_EPSILON = 1e-6


def advantages(rewards: Sequence[float], divide_by_deviation: bool = True) -> list[float]:
    """Returns one group's advantages (Eq. 9). Equal rewards give exactly 0, which rounding in the mean would not."""
    if min(rewards) == max(rewards):
        return [0.0] * len(rewards)
    mean = fmean(rewards)
    spread = stdev(rewards) + STD_EPSILON if divide_by_deviation else 1.0
    return [(reward - mean) / spread for reward in rewards]
