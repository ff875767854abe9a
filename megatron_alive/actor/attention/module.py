"""The attention module that we put into Megatron's transformer layer, and what every layer is told of a row."""

from dataclasses import dataclass, field
from typing import Any

from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor, nn

from megatron_alive.actor.attention.rotary import RowRotation
from megatron_alive.actor.attention.tree import Tree, tree_attention


@dataclass(frozen=True)
class SamplerRoutes:
    """The experts that the sampler chose for this rank's tokens of a row."""

    experts: Tensor  # [tokens, layers, experts of a token]
    is_given: Tensor  # [tokens, 1]


@dataclass(kw_only=True)
class RowContext(PackedSeqParams):
    """What the layers need of a row. Megatron hands this argument to each of them, also when it recomputes one."""

    tree: Tree
    rotation: RowRotation
    experts: dict[int, Tensor] = field(default_factory=dict)  # by layer: those that each token was sent to
    sampler_routes: SamplerRoutes | None = None


class TreeAttention(nn.Module):
    """Replaces Megatron's core attention. It also applies the rotary embedding, by the row's own positions."""

    def __init__(self, config: Any, **_: Any) -> None:
        super().__init__()
        self._scale: float | None = config.softmax_scale

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: RowContext, **__: Any
    ) -> Tensor:
        row = packed_seq_params
        # Megatron's tensors are [tokens, batch, heads, head size], and a micro-batch is one row.
        query = row.rotation.apply(query.squeeze(1))
        key = row.rotation.apply(key.squeeze(1))
        value = value.squeeze(1)
        head_size, value_size = query.shape[-1], value.shape[-1]
        if self._scale:  # The kernels divide by the root of the head size.
            query = query * (self._scale * head_size**0.5)
        if value_size < head_size:  # They also need values of that size.
            value = nn.functional.pad(value, (0, head_size - value_size))
        return tree_attention(query, key, value, row.tree)[..., :value_size].reshape(len(query), 1, -1)
