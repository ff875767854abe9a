"""Group-relative advantages."""

from collections.abc import Sequence
from statistics import fmean, stdev


def advantages(rewards: Sequence[float]) -> list[float]:
    """Eq. 9, for one group. Equal rewards give exactly 0, which rounding in the mean would not."""
    if min(rewards) == max(rewards):
        return [0.0] * len(rewards)
    mean, spread = fmean(rewards), stdev(rewards) + 1e-6
    return [(reward - mean) / spread for reward in rewards]
