"""Turns what `term_loss` measured, summed over each update, into a step's metrics."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from megatron_alive.config.schema import ObjectiveConfig
from megatron_alive.objective.samples import Metrics, Sample, WeightedSample
from megatron_alive.objective.terms import Kind, loss_terms

# These terms have metrics in every step, and the others only in a step that has samples of them.
ALWAYS_REPORTED = ("constructor", "solver", "fcp")


def loss_metrics(
    objective: ObjectiveConfig,
    samples: Sequence[Sample],
    trained: Sequence[WeightedSample],
    sums_by_update: Sequence[Counter[str]],
) -> Metrics:
    """Returns each term's loss, KL and entropy, without their coefficients, and the gap and the clipped shares."""
    sums: Counter[str] = Counter()
    for own in sums_by_update:
        sums.update(own)
    metrics: Metrics = {"logprob_gap": sums["gap"] / sums["compared"] if sums["compared"] else None}
    if objective.token_band or objective.sequence_band:
        metrics["masked"] = sums["masked"] / max(sums["compared"], 1)
    clippings = {"clipped": sums} | {f"clipped/update_{n}": own for n, own in enumerate(sums_by_update, start=1)}
    for key, own in clippings.items():  # A user's own loss does not tell what it clips.
        metrics[key] = None if objective.loss else own["clipped"] / max(own["clippable"], 1)

    present = {sample.term for sample in samples}
    for name, term in loss_terms(objective).items():
        if name not in present and name not in ALWAYS_REPORTED:
            continue
        items = [item for item in trained if item.term == term]
        tokens = sum(len(item.sample.response_ids) for item in items)
        loss = fmean(own[f"loss/{name}"] for own in sums_by_update)
        metrics[f"loss/{name}"] = loss / term.coefficient if term.coefficient else None
        metrics[f"trained/{name}"] = sum(item.loss_weight > 0 for item in items)
        if term.kl or term.kind is Kind.HINTED:
            metrics[f"kl/{name}"] = sums[f"kl/{name}"] / tokens if tokens else None
        if term.kind is Kind.OFF_POLICY:
            metrics[f"importance/{name}"] = sums[f"importance/{name}"] / tokens if tokens else None
        if term.entropy_bonus:
            metrics[f"entropy/{name}"] = sums[f"entropy/{name}"] / tokens if tokens else None
    return metrics
