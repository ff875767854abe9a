"""The modules that we put into Megatron's transformer layer: attention over rows, and the choice of experts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor, nn

from megatron_alive.actor.attention import Tree, tree_attention
from megatron_alive.actor.products import float32_product
from megatron_alive.actor.rotary import RowRotation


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


class ExpertChoice:
    """Takes the place of a router's RouterReplay. It records a row's experts, and replays any already recorded."""

    def __init__(self, layer: Any) -> None:
        self._layer_number: int = layer.layer_number
        layer.mlp.router.router_replay = self
        layer.register_forward_pre_hook(self._enter_row, with_kwargs=True)

    def _enter_row(self, _layer: nn.Module, _arguments: Any, options: dict[str, Any]) -> None:
        row: RowContext = options["packed_seq_params"]
        self._row_experts, self._sampler_routes = row.experts, row.sampler_routes

    def leave_row(self) -> None:
        self._row_experts, self._sampler_routes = {}, None

    def get_replay_topk(
        self, scores: Tensor, topk: int, groups: int | None, group_topk: int | None, choose: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        """Returns the scores and the indices of each token's experts, as the router's own `choose` does."""
        if self._layer_number not in self._row_experts:
            experts = choose(scores.detach(), topk, groups, group_topk)[1].to(torch.int16)
            if given := self._sampler_routes:
                experts = torch.where(given.is_given, given.experts[:, self._layer_number - 1], experts)
            self._row_experts[self._layer_number] = experts
        chosen = self._row_experts[self._layer_number].long()
        return scores.gather(1, chosen), chosen


def router_logits(router: nn.Module, hidden: Tensor) -> Tensor:
    """Replaces a router's `gating`. Without Transformer Engine, that takes a slow product of float32 copies."""
    return _RouterLogits.apply(hidden.flatten(0, 1), router.weight).unflatten(0, hidden.shape[:2])


class _RouterLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        return float32_product(hidden, weight.T)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        grad_logits = gradients[0].to(hidden.dtype)
        return grad_logits @ weight, grad_logits.T @ hidden if weight.requires_grad else None
