"""The loss of one term's tokens in a micro-batch, as a pure function of their log-probabilities, in float32."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_alive.config.schema import ObjectiveConfig
from megatron_alive.objective.policy_losses import Responses, choose_policy_loss, sequence_ratios, token_ratios
from megatron_alive.objective.terms import Kind, LossTerm

IMPORTANCE_CAP = 2.0
Band = tuple[float, float]  # the lowest and the highest ratio that are kept
# Values for each token, which `metrics.py` reports once they are summed over an update.
Measures = dict[str, Tensor]


@dataclass(frozen=True)
class TermTokens:
    """The response tokens of one term in a micro-batch, and all that has been recorded of each."""

    responses: Responses
    weights: Tensor  # of each token's loss in the update's
    sampler_logprobs: Tensor | None = None  # unless the samples were recorded without them
    reference_logprobs: Tensor | None = None  # under the starting weights, for a KL penalty
    slow_logprobs: Tensor | None = None  # under the slow copy, for a hinted term
    entropy: Tensor | None = None  # for an entropy bonus


def term_loss(
    term: LossTerm, tokens: TermTokens, objective: ObjectiveConfig, importance_weights: bool
) -> tuple[Tensor, Measures]:
    """Returns these tokens' share of the update's loss (Eq. 13), and what was measured on the way."""
    responses, sampler = tokens.responses, tokens.sampler_logprobs
    logprobs, old = responses.logprobs, responses.old_logprobs
    measures: Measures = {}

    if term.kind is Kind.LIKELIHOOD:
        losses = likelihood_loss(logprobs)
    elif term.kind is Kind.HINTED:
        assert tokens.slow_logprobs is not None
        losses = self_distillation(logprobs, old, tokens.slow_logprobs)
        measures[f"kl/{term.name}"] = logprobs - tokens.slow_logprobs
    else:
        losses, clipped = choose_policy_loss(objective)(responses)
        if clipped is not None:
            measures |= {"clipped": clipped, "clippable": responses.advantages != 0}

    if term.kl and tokens.reference_logprobs is not None:
        measures[f"kl/{term.name}"] = kl = kl_estimate(logprobs, tokens.reference_logprobs, objective.kl_cap)
        losses = losses + term.kl * kl
    if term.kind is Kind.OFF_POLICY:
        assert sampler is not None
        measures[f"importance/{term.name}"] = correction = truncated_importance_weights(old, sampler)
        losses = losses * correction
    elif importance_weights and sampler is not None:
        losses = losses * truncated_importance_weights(old, sampler)
    if term.entropy_bonus:  # The entropy is exact, whichever token was sampled, so it has no importance weight.
        assert tokens.entropy is not None
        measures[f"entropy/{term.name}"] = tokens.entropy
        losses = losses - term.entropy_bonus * tokens.entropy
    if sampler is not None and term.kind is not Kind.OFF_POLICY:  # Its sampler is meant to differ.
        measures |= {"gap": (old - sampler).abs(), "compared": torch.ones_like(old)}
        if objective.token_band or objective.sequence_band:
            bands = objective.token_band, objective.sequence_band
            measures["masked"] = is_masked = outside_bands(old, sampler, responses.lengths, *bands)
            losses = torch.where(is_masked, 0, losses)

    measures[f"loss/{term.name}"] = weighted = tokens.weights * losses
    return weighted.sum(), measures


def likelihood_loss(logprobs: Tensor) -> Tensor:
    """Returns the negative log-likelihood, which is the loss of FCP (Eq. 12) and of distillation (Eq. 14)."""
    return -logprobs


def self_distillation(logprobs: Tensor, old: Tensor, slow: Tensor) -> Tensor:
    """Returns SDPO's loss in its sampled form, whose expected gradient is that of the reverse KL to `slow`."""
    present = logprobs.detach()
    return token_ratios(present, old).clamp(max=IMPORTANCE_CAP) * (present - slow) * logprobs


def kl_estimate(logprobs: Tensor, reference: Tensor, cap: float | None = None) -> Tensor:
    """Returns the KL term of Eq. 6 and 10, by the k3 estimator."""
    log_ratio = reference - logprobs
    if cap is None:
        return torch.expm1(log_ratio) - log_ratio
    # This bound is beyond the cap. Without it the exponential could overflow, and its gradient would be NaN.
    log_ratio = log_ratio.clamp(max=math.log1p(cap) + 2)
    return (torch.expm1(log_ratio) - log_ratio).clamp(max=cap)


def truncated_importance_weights(old: Tensor, sampler: Tensor) -> Tensor:
    """Returns the weights that correct for the sampler's probabilities not being the trainer's."""
    return token_ratios(old, sampler).clamp(max=IMPORTANCE_CAP)


def outside_bands(
    old: Tensor, sampler: Tensor, lengths: Tensor, token_band: Band | None, sequence_band: Band | None
) -> Tensor:
    """Returns a mask of the tokens on which, or on whose sequence, the trainer and the sampler disagree too much."""
    outside = torch.zeros_like(old, dtype=torch.bool)
    if token_band:
        outside |= _is_outside(token_ratios(old, sampler), token_band)
    if sequence_band:
        outside |= _is_outside(sequence_ratios(old, sampler, lengths), sequence_band)
    return outside


def _is_outside(ratios: Tensor, band: Band) -> Tensor:
    low, high = band
    return (ratios < low) | (ratios > high)
