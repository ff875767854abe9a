"""A layer's experts in two stacked weights, for where Transformer Engine's grouped ones are absent.

Megatron's own would build a graph, a weight gradient and several copies for each expert.
"""

from typing import Any

import numpy as np
import torch
from megatron.core.activation_policy.recompute.checkpointing import is_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from torch import Tensor, nn
from torch.nn.functional import pad

from megatron_alive.actor.torch_layers.activation import weighted_swiglu, weighted_swiglu_backward
from megatron_alive.actor.torch_layers.products import (
    GROUPED_ALIGNMENT,
    ExpertProducts,
    add_product,
    expert_products,
    float32_product,
)
from megatron_alive.actor.transfer import to_device


class StackedExperts(nn.Module):
    """Takes the place of Megatron's `SequentialMLP`, and has its weights' names in a checkpoint."""

    def __init__(
        self, device: torch.device, has_grouped_kernel: bool, experts: int, config: Any, pg_collection: Any, **_: Any
    ) -> None:
        super().__init__()
        self._has_grouped_kernel = has_grouped_kernel
        self._expert_group, self._replica_group = pg_collection.ep, pg_collection.expt_dp
        self._limit: float | None = config.activation_func_clamp_value
        self.linear_fc1 = _Stack(config, device, experts, 2 * config.moe_ffn_hidden_size, config.hidden_size)
        self.linear_fc2 = _Stack(config, device, experts, config.hidden_size, config.moe_ffn_hidden_size)

    def forward(self, tokens: Tensor, counts: Tensor, probabilities: Tensor) -> tuple[Tensor, None]:
        """The tokens are sorted by expert, and each has its router probability. `counts` is on the host."""
        (fc1, bias1), (fc2, bias2) = self.linear_fc1(), self.linear_fc2()
        products = expert_products(counts.tolist(), fc2, self._has_grouped_kernel)
        is_recomputed = is_checkpointing() and torch.is_grad_enabled()
        one_hot = None if bias1 is None else one_hot_experts(counts.tolist(), tokens)
        tensors = tokens, probabilities[:, None], one_hot, fc1, fc2, bias1, bias2
        return _Experts.apply(*tensors, *_factors(fc1), *_factors(fc2), products, self._limit, is_recomputed), None

    def sharded_state_dict(self, prefix: str, sharded_offsets: tuple[Any, ...], metadata: Any) -> dict[str, Any]:
        expert_axis = len(sharded_offsets)
        own_experts = expert_axis, self._expert_group.rank(), self._expert_group.size()
        return {
            f"{prefix}{name}": ShardedTensor.from_rank_offsets(
                f"{prefix}experts.{name}",
                stack,
                *sharded_offsets,
                own_experts,
                replica_id=(0, 0, self._replica_group.rank()),
                prepend_axis_num=expert_axis,
            )
            for name, stack in self.named_parameters()
        }


class _Stack(nn.Module):
    """One projection of all the experts. Megatron exempts its bias from weight decay by the name `.bias`."""

    def __init__(self, config: Any, device: torch.device, experts: int, outputs: int, inputs: int) -> None:
        super().__init__()
        self.weight = _parameter(config, device, experts, outputs, inputs)
        self.bias = _parameter(config, device, experts, outputs) if config.add_bias_linear else None

    def forward(self) -> tuple[Tensor, Tensor | None]:
        """Hands out the parameters. Megatron waits for their gathering only when their own module is called."""
        return self.weight, self.bias


def _parameter(config: Any, device: torch.device, *shape: int) -> nn.Parameter:
    """Returns a weight with the marks that tell Megatron which ranks hold the same experts."""
    weight = nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=device))
    set_tensor_model_parallel_attributes(weight, is_parallel=True, dim=0, stride=1)
    vars(weight)["allreduce"] = config.expert_model_parallel_size == config.tensor_model_parallel_size == 1
    return weight


def one_hot_experts(counts: list[int], tokens: Tensor) -> Tensor:
    """Returns each token's expert, as [tokens, experts].

    A product with it adds all the experts' biases, or sums their gradients in float32 and without atomics.
    """
    experts = to_device(np.repeat(np.arange(len(counts)), counts), tokens.device)
    return torch.eye(len(counts), dtype=tokens.dtype, device=tokens.device).index_select(0, experts)


def _add_bias_gradient(bias: Any, factors: Tensor, grad_output: Tensor) -> None:
    if bias.requires_grad:
        add_product(bias.main_grad, factors.T, grad_output)


def note_factors(merged: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Marks a stack as LoRA's sum with `b @ a`. Its gradient then goes straight to those, and is never formed."""
    padding = -a.shape[1] % GROUPED_ALIGNMENT
    vars(merged)["factors"] = pad(a, (0, 0, 0, padding)), pad(b, (0, padding))
    return merged


def _factors(weight: Tensor) -> tuple[Tensor | None, Tensor | None]:
    return getattr(weight, "factors", (None, None))


def _weight_gradients(
    products: ExpertProducts, weight: Any, a: Tensor | None, b: Tensor, grad_output: Tensor, inputs: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """Returns the gradients of LoRA's factors. A weight that trains itself adds to Megatron's float32 buffer."""
    if a is not None:
        return (
            products.weight_gradient(products.multiply(grad_output, b), inputs),
            products.weight_gradient(grad_output, products.multiply(inputs, a.mT)),
        )
    if weight.requires_grad:
        products.add_weight_gradient(weight.main_grad, grad_output, inputs)
    return None, None


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        tokens: Tensor,
        probabilities: Tensor,
        one_hot: Tensor | None,  # None if there are no biases
        fc1: Tensor,
        fc2: Tensor,
        bias1: Tensor,
        bias2: Tensor,
        a1: Tensor | None,  # These four are None without LoRA.
        b1: Tensor | None,
        a2: Tensor | None,
        b2: Tensor | None,
        products: ExpertProducts,
        limit: float | None,
        is_recomputed: bool,
    ) -> Tensor:
        gate_up = products.multiply(tokens, fc1.mT)
        if one_hot is not None:
            gate_up.addmm_(one_hot, bias1)
        ctx.save_for_backward(tokens, probabilities, one_hot, gate_up, fc1, fc2, bias1, bias2, a1, b1, a2, b2)
        ctx.products, ctx.limit = products, limit
        if is_recomputed:  # The rest of the layer only moves and adds the output, so no gradient depends on its values.
            return torch.empty_like(tokens)
        output = products.multiply(weighted_swiglu(gate_up, probabilities, limit), fc2.mT)
        if one_hot is not None:  # The router's probability weights all of an expert's output, and so this bias too.
            output.addmm_(one_hot * probabilities.to(one_hot.dtype), bias2)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (grad_output,) = gradients
        tokens, probabilities, one_hot, gate_up, fc1, fc2, bias1, bias2, a1, b1, a2, b2 = ctx.saved_tensors
        products: ExpertProducts = ctx.products
        hidden, grad_gate_up, grad_probabilities = weighted_swiglu_backward(
            gate_up, probabilities, products.multiply(grad_output, fc2), ctx.limit
        )
        if one_hot is not None:
            _add_bias_gradient(bias1, one_hot, grad_gate_up)
            _add_bias_gradient(bias2, one_hot * probabilities.to(one_hot.dtype), grad_output)
            grad_probabilities += (float32_product(grad_output, bias2.T) * one_hot).sum(dim=1, keepdim=True)
        grad_factors2 = _weight_gradients(products, fc2, a2, b2, grad_output, hidden)
        grad_factors1 = _weight_gradients(products, fc1, a1, b1, grad_gate_up, tokens)
        grad_tokens = products.multiply(grad_gate_up, fc1)
        return grad_tokens, grad_probabilities, *[None] * 5, *grad_factors1, *grad_factors2, *[None] * 3
