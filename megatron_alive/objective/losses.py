"""The loss of each response token, in float32. A sequence's loss is the mean over its tokens."""

import math

import torch
from torch import Tensor

IMPORTANCE_CAP = 2.0
Band = tuple[float, float]  # the lowest and the highest ratio that are kept


def token_ratios(logprobs: Tensor, old: Tensor) -> Tensor:
    """Returns GRPO's ratios (Eq. 11), one for each token."""
    return (logprobs - old).exp()


def sequence_ratios(logprobs: Tensor, old: Tensor, lengths: Tensor) -> Tensor:
    """Returns GSPO's ratios (Eq. 11): exp of a sequence's mean log-ratio, repeated for each of its tokens.

    The gradient goes through each token's own log-probability. Averaged over a sequence that is GSPO's gradient, and
    it lets an importance weight scale one token's share.
    """
    # Checking the lengths would make the host wait for the GPU.
    means = torch.segment_reduce((logprobs - old).detach(), "mean", lengths=lengths, unsafe=True)
    return (means.repeat_interleave(lengths, output_size=len(logprobs)) + (logprobs - logprobs.detach())).exp()


def surrogate(ratios: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Returns the clipped objective of Eq. 6 and 10, and a mask of the tokens whose gradient the clip stops."""
    clipped = ((advantages > 0) & (ratios > 1 + high)) | ((advantages < 0) & (ratios < 1 - low))
    return torch.where(clipped, ratios.detach().clamp(1 - low, 1 + high), ratios) * advantages, clipped


def kl_estimate(logprobs: Tensor, reference: Tensor, cap: float | None = None) -> Tensor:
    """Returns the KL term of Eq. 6 and 10, by the k3 estimator."""
    log_ratio = reference - logprobs
    if cap is None:
        return torch.expm1(log_ratio) - log_ratio
    # This bound is beyond the cap. Without it the exponential could overflow, and its gradient would be NaN.
    log_ratio = log_ratio.clamp(max=math.log1p(cap) + 2)
    return (torch.expm1(log_ratio) - log_ratio).clamp(max=cap)


def self_distillation(logprobs: Tensor, old: Tensor, slow: Tensor) -> Tensor:
    """Returns SDPO's loss in its sampled form, whose expected gradient is that of the reverse KL to `slow`."""
    present = logprobs.detach()
    return token_ratios(present, old).clamp(max=IMPORTANCE_CAP) * (present - slow) * logprobs


def importance_weights(old: Tensor, sampler: Tensor) -> Tensor:
    """Returns truncated importance weights, which correct for the sampler's probabilities not being the trainer's."""
    return (old - sampler).exp().clamp(max=IMPORTANCE_CAP)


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


def likelihood_loss(logprobs: Tensor) -> Tensor:
    """Returns the negative log-likelihood, which is the loss of FCP (Eq. 12) and of distillation (Eq. 14)."""
    return -logprobs
