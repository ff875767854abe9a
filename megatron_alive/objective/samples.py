"""Defines samples, and settles each one's loss weight (Eq. 13) before any packing into micro-batches."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from megatron_alive.config.schema import ObjectiveConfig, Term

Ids = NDArray[np.int32]
Logprobs = NDArray[np.float32]
# The experts that each token went to: [tokens, layers, experts of a token]. A dense layer's entries mean nothing.
Routes = NDArray[np.uint8 | np.uint16]
TERMS: tuple[Term, ...] = get_args(Term)
POLICY_TERMS = ("constructor", "solver")  # These have advantages.
LIKELIHOOD_TERMS = ("fcp", "distill", "sft")
Metrics = dict[str, float | None]  # None is a mean over nothing


@dataclass(frozen=True)
class Sample:
    document: int  # its document's number within the step
    term: Term
    prompt_ids: Ids
    response_ids: Ids
    advantage: float | None = None  # None for all but the policy terms
    sampler_logprobs: Logprobs | None = None
    version: int | None = None  # the step whose weights sampled it, or its first token; 0 is the start
    token_versions: Ids | None = None  # the same for each response token, if the weights changed within it
    routes: Routes | None = None  # the sampler's, for the prompt and all but the last token of the response
    hinted_prompt_ids: Ids | None = None  # for `sdpo`: the prompt after which the slow copy scores the response
    weight: float = 1.0  # multiplies its loss, and is not in its term's divisor


@dataclass(frozen=True)
class WeightedSample:
    """Holds a sample as the actor takes it. To the actor, its term is only the name under which to report its loss."""

    sample: Sample
    loss_weight: float  # of the mean over its tokens: its term's coefficient, times its share of the term's average
    kl: float  # the coefficient of its KL term
    slow_logprobs: Logprobs | None = None  # of its response after the hinted prompt, once the slow copy has scored it

    @property
    def has_policy_loss(self) -> bool:
        """Returns whether its loss is of the distribution that sampled it, rather than its response's likelihood."""
        return self.sample.term in POLICY_TERMS or self.sample.hinted_prompt_ids is not None


def term_coefficients(objective: ObjectiveConfig) -> dict[Term, float]:
    return {
        "constructor": 1.0,
        "solver": 1.0,
        "fcp": objective.fcp_weight,
        "distill": objective.distill_weight,
        "sft": 1.0,
        "sdpo": 1.0,
    }


def kl_coefficients(objective: ObjectiveConfig) -> dict[Term, float]:
    return {"constructor": objective.constructor_kl, "solver": objective.solver_kl}


def split_into_updates(samples: Sequence[Sample], objective: ObjectiveConfig) -> list[list[WeightedSample]]:
    """Returns the weighted samples of each update. The updates take equal numbers of consecutive documents."""
    documents = 1 + max((sample.document for sample in samples), default=0)
    by_update: list[list[Sample]] = [[] for _ in range(objective.updates_per_step)]
    for sample in samples:
        by_update[sample.document * objective.updates_per_step // documents].append(sample)
    updates = [_weigh(update, objective) for update in by_update]

    measures_gap = any(item.sample.sampler_logprobs is not None for update in updates for item in update)
    if not measures_gap:
        # Add one sample of loss weight 0, so that the gap to the sampler is measured even with nothing to learn.
        probe = next((sample for sample in samples if sample.sampler_logprobs is not None), None)
        if probe is not None:
            updates[0].append(WeightedSample(probe, loss_weight=0.0, kl=0.0))
    return updates


def _weigh(samples: Sequence[Sample], objective: ObjectiveConfig) -> list[WeightedSample]:
    """Gives each sample of one update its loss weight, and leaves out those that would have no gradient."""
    totals: Counter[Term] = Counter()
    for sample in samples:
        totals[sample.term] += _size(sample, objective.averaging)
    coefficients = term_coefficients(objective)
    kl_by_term = kl_coefficients(objective)
    weighted = []
    for sample in samples:
        loss_weight = (
            coefficients[sample.term] * sample.weight * _size(sample, objective.averaging) / totals[sample.term]
        )
        kl = kl_by_term.get(sample.term, 0.0)
        # A sample with advantage 0 stays in its term's divisor, but may have no gradient of its own.
        has_gradient = sample.advantage != 0 or kl != 0 or objective.load_balancing != 0
        if loss_weight and has_gradient:
            weighted.append(WeightedSample(sample, loss_weight, kl))
    return weighted


def _size(sample: Sample, averaging: str) -> int:
    """Returns what a sample counts for in its term's average: one sequence, or its tokens.

    A likelihood of the policy's own outputs that is divided by each one's length rewards short outputs.
    """
    by_token = averaging == "token" or (averaging == "auto" and sample.term in LIKELIHOOD_TERMS)
    return len(sample.response_ids) if by_token else 1
