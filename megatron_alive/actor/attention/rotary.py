"""Rotary embeddings from a row's own positions. Megatron's would silently count along the row instead."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_alive.actor.torch_layers.fusion import fused
from megatron_alive.models.architecture import Architecture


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
        angles, self._magnitude = frequencies(architecture)
        self._frequencies = angles.to(device)
        latent = architecture.features.latent
        self._start = latent.plain_size if latent else 0

    def at(self, positions: Tensor, dtype: torch.dtype) -> RowRotation:
        angles = (positions[:, None].float() * self._frequencies)[:, None]
        cos, sin = self._magnitude * angles.cos(), self._magnitude * angles.sin()
        return RowRotation(cos.to(dtype), sin.to(dtype), self._start)


def frequencies(architecture: Architecture) -> tuple[Tensor, float]:
    """Returns the angle per position of each pair of dimensions, and the factor by which a rotation lengthens them."""
    rope, size = architecture.rope, architecture.rotary_size
    if rope["rope_type"] == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size), 1.0
    from transformers import PreTrainedConfig  # Only a model with scaling pays for this import.
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = PreTrainedConfig(
        rope_parameters=rope | {"partial_rotary_factor": 1.0},  # `size` is the rotated part alone.
        hidden_size=size,
        num_attention_heads=1,
        max_position_embeddings=architecture.context,
    )
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)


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
