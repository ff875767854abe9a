"""Copies tokens to their experts, and sums the results in float32 and in a fixed order.

Megatron's dispatcher uses `scatter_add` and the gradient of `index_select`, which on a GPU add with atomics in the
tensor's own precision. That loses accuracy, and its order varies, so equal weights would give unequal outputs.
"""

from typing import Any, NamedTuple

import torch
from megatron.core.transformer.moe import moe_utils, token_dispatcher
from torch import Tensor

from megatron_alive.actor.torch_layers.fusion import fused


class _Copies(NamedTuple):
    """Which token each copy is of, with the copies sorted by expert, and where each token's copies are."""

    tokens: Tensor  # [copies]
    places: Tensor  # [tokens, experts of a token]


@fused(kernels=1)
def _sum_copies(copies: Tensor, places: Tensor) -> Tensor:
    """Sums each token's copies in float32, in the experts' order."""
    first, *others = places.unbind(dim=1)
    total = copies.index_select(0, first).float()
    for place in others:
        total += copies.index_select(0, place)
    return total.to(copies.dtype)


class _CopyToExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, order: _Copies) -> Tensor:
        ctx.order = order
        return tokens.index_select(0, order.tokens)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return _sum_copies(gradients[0], ctx.order.places), None


class _SumFromExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, copies: Tensor, order: _Copies) -> Tensor:
        ctx.order = order
        return _sum_copies(copies, order.places)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0].index_select(0, ctx.order.tokens), None


def _permute(tokens: Tensor, routing_map: Tensor, *, probs: Tensor, fused: bool, **options: Any) -> tuple[Any, ...]:
    if fused:
        return tuple(moe_utils.permute(tokens, routing_map, probs=probs, fused=True, **options))
    chosen = routing_map.T.flatten().nonzero_static(size=options["num_out_tokens"])[:, 0]
    token_of_copy = chosen % len(tokens)
    order = _Copies(token_of_copy, token_of_copy.int().argsort(stable=True).view(len(tokens), -1))
    return _CopyToExperts.apply(tokens, order), probs.T.flatten().index_select(0, chosen), order, None, None


def _unpermute(copies: Tensor, order: Any, *, fused: bool, **options: Any) -> Tensor:
    if fused:
        return moe_utils.unpermute(copies, order, fused=True, **options)
    return _SumFromExperts.apply(copies, order)


def _sort_chunks(
    copies: Tensor, sizes: Tensor, order: Tensor, probs: Tensor | None = None, fused: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Leaves alone the copies that come from a single rank, which are in order."""
    if not fused and order.equal(torch.arange(len(order))):
        return copies, probs
    return moe_utils.sort_chunks_by_idxs(copies, sizes, order, probs, fused)


def sum_experts_in_order() -> None:
    """Replaces the two steps of Megatron's dispatcher that use atomics. Transformer Engine's fused ones have none."""
    token_dispatcher.permute, token_dispatcher.unpermute = _permute, _unpermute
    token_dispatcher.sort_chunks_by_idxs = _sort_chunks
