"""How far the reviewer tells right solutions from wrong ones, which is how far its reviews count."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from megatron_alive.base.intervals import wilson
from megatron_alive.objective.samples import Metrics

# The evidence is of about so many tasks, the newest, since a reviewer changes as the policy trains.
REMEMBERED_TASKS = 100
# Less trust than this would not repay the reviews' tokens.
MIN_TRUST = 0.1


def concordance(right: Sequence[float], wrong: Sequence[float]) -> float | None:
    """Returns the fraction of pairs in which the right solution scores above the wrong one, less that of the reverse.

    It is 2 · AUROC − 1: 1 for a reviewer that is always right, and 0 for one that guesses or gives all the same score.
    """
    if not (right and wrong):
        return None
    return fmean((high > low) - (high < low) for high in right for low in wrong)


@dataclass(frozen=True)
class Evidence:
    """The tasks on which the reviewer has been checked. It follows from a run's metrics, so a resume finds it there."""

    tasks: float = 0.0
    concordance: float = 0.0  # their mean

    def after(self, step: Metrics) -> "Evidence":
        """Returns the evidence with that of one more step."""
        tasks, mean = step.get("reviewer/checked"), step.get("reviewer/concordance")
        if not tasks or mean is None:
            return self
        earlier = min(self.tasks, max(0, REMEMBERED_TASKS - tasks))
        return Evidence(earlier + tasks, (earlier * self.concordance + tasks * mean) / (earlier + tasks))

    @property
    def trust(self) -> float:
        """Returns the low end of Wilson's interval for the concordance, or 0 if that is too low."""
        if not self.tasks:
            return 0.0
        _, low_auroc, _ = wilson((1 + self.concordance) / 2, self.tasks)
        low = 2 * low_auroc - 1
        return low if low >= MIN_TRUST else 0.0
