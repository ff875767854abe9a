"""Rotary embeddings from a row's own positions. Megatron's would silently count along the row instead."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_alive.actor.fusion import fused
from megatron_alive.models.architecture import Architecture
from megatron_alive.models.yarn import rotation_magnitude


@dataclass(frozen=True)
class RowRotation:
    """Rotates the heads of one row's tokens. `cos` and `sin` are [tokens, 1, rotated dimensions / 2]."""

    cos: Tensor
    sin: Tensor
    start: int  # the first dimension that is rotated

    def apply(self, heads: Tensor) -> Tensor:
        """`heads` is [tokens, heads, head size]."""
        size = 2 * self.cos.shape[-1]
        if size == heads.shape[-1]:
            return _Rotation.apply(heads, self.cos, self.sin)
        before, rotated, after = heads.tensor_split((self.start, self.start + size), dim=-1)
        return torch.cat([before, _Rotation.apply(rotated, self.cos, self.sin), after], dim=-1)


class RotaryEmbedding:
    def __init__(self, architecture: Architecture, device: torch.device) -> None:
        self._frequencies = frequencies(architecture.rope, architecture.rotary_size).to(device)
        self._magnitude = rotation_magnitude(architecture.rope)
        latent = architecture.features.latent
        self._start = latent.plain_size if latent else 0

    def at(self, positions: Tensor, dtype: torch.dtype) -> RowRotation:
        angles = (positions[:, None].float() * self._frequencies)[:, None]
        cos, sin = self._magnitude * angles.cos(), self._magnitude * angles.sin()
        return RowRotation(cos.to(dtype), sin.to(dtype), self._start)


def frequencies(rope: dict[str, Any], size: int) -> Tensor:
    """Returns the angle per position of each pair of `size` dimensions, scaled as the model's config says."""
    plain = 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size)
    if rope["rope_type"] == "linear":
        return plain / rope["factor"]
    if rope["rope_type"] == "llama3":
        # Slow frequencies are divided by the factor, fast ones are kept, and those between are blended.
        turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        return (1 - kept) * plain / rope["factor"] + kept * plain
    if rope["rope_type"] == "yarn":
        stretched = _yarn_ramp(rope, size)
        return stretched * plain / rope["factor"] + (1 - stretched) * plain
    return plain


def _yarn_ramp(rope: dict[str, Any], size: int) -> Tensor:
    """Returns how far each pair is stretched: not if it turns often in the original context, and fully if seldom."""

    def pair_that_makes(turns: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / turns
        return size / 2 * math.log(wavelength / (2 * math.pi), rope["rope_theta"])

    first, last = pair_that_makes(rope.get("beta_fast") or 32), pair_that_makes(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return ((torch.arange(size // 2) - first) / (last - first or 1e-3)).clamp(0, 1)


@fused(kernels=1)
def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    # Changing the halves of one result in place would compile to two kernels.
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([(first * cos).addcmul_(second, sin, value=-1), (second * cos).addcmul_(first, sin)], dim=-1)


class _Rotation(torch.autograd.Function):
    """A rotation's gradient is the opposite rotation, which is one kernel where autograd launches a dozen."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(heads, cos, sin)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotate(gradients[0], cos, -sin), None, None
