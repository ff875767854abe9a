"""Defines samples, and settles each one's loss weight (Eq. 13) before any packing into micro-batches."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megatron_alive.base.errors import UserError
from megatron_alive.config.schema import ObjectiveConfig, Term
from megatron_alive.objective.terms import KINDS, Kind, LossTerm, loss_terms

Ids = NDArray[np.int32]
Logprobs = NDArray[np.float32]
# The experts that each token went to: [tokens, layers, experts of a token]. A dense layer's entries mean nothing.
Routes = NDArray[np.uint8 | np.uint16]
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
    hinted_prompt_ids: Ids | None = None  # for a hinted term: the prompt after which the slow copy scores it
    weight: float = 1.0  # multiplies its loss, and is not in its term's divisor

    @property
    def measures_gap(self) -> bool:
        """Tells whether the sampler's log-probabilities are of its response after this very prompt."""
        return self.sampler_logprobs is not None and KINDS[self.term] is not Kind.OFF_POLICY


@dataclass(frozen=True)
class WeightedSample:
    """A sample as the actor takes it."""

    sample: Sample
    term: LossTerm
    loss_weight: float  # of the mean over its tokens: its term's coefficient, times its share of the term's average
    slow_logprobs: Logprobs | None = None  # of its response after the hinted prompt, once the slow copy has scored it


def split_into_updates(samples: Sequence[Sample], objective: ObjectiveConfig) -> list[list[WeightedSample]]:
    """Returns the weighted samples of each update. The updates take equal numbers of consecutive documents."""
    terms = loss_terms(objective)
    documents = 1 + max((sample.document for sample in samples), default=0)
    by_update: list[list[Sample]] = [[] for _ in range(objective.updates_per_step)]
    for sample in samples:
        if KINDS[sample.term] is Kind.HINTED and not objective.has_slow_copy:
            raise UserError(f"Samples of {sample.term} need a slow copy. Add {sample.term} to objective.terms.")
        by_update[sample.document * objective.updates_per_step // documents].append(sample)
    updates = [[item for item in _weigh(own, terms) if _has_gradient(item, objective)] for own in by_update]

    if not any(item.sample.measures_gap for update in updates for item in update):
        # Add one sample of loss weight 0, so that the gap to the sampler is measured even with nothing to learn.
        probe = next((sample for sample in samples if sample.measures_gap), None)
        if probe is not None:
            updates[0].append(WeightedSample(probe, terms[probe.term], loss_weight=0.0))
    return updates


def _weigh(samples: Sequence[Sample], terms: dict[Term, LossTerm]) -> list[WeightedSample]:
    """Gives each sample of one update its share of its term's average, over sequences or over tokens."""

    def size(sample: Sample) -> int:
        return len(sample.response_ids) if terms[sample.term].averages_tokens else 1

    totals: Counter[Term] = Counter()
    for sample in samples:
        totals[sample.term] += size(sample)
    weighted = []
    for sample in samples:
        term = terms[sample.term]
        loss_weight = term.coefficient * sample.weight * size(sample) / totals[sample.term]
        weighted.append(WeightedSample(sample, term, loss_weight))
    return weighted


def _has_gradient(item: WeightedSample, objective: ObjectiveConfig) -> bool:
    """A sample with advantage 0 stays in its term's divisor, but need not be run unless its loss has more to it."""
    if not item.loss_weight:
        return False
    has_more = item.term.kl or item.term.entropy_bonus or objective.load_balancing or objective.loss
    return item.sample.advantage != 0 or bool(has_more)
