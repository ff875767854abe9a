"""SwiGLU, for dense MLPs and for experts. Its input has the gate and the up projection side by side."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from megatron_alive.actor.torch_layers.fusion import fused


def swiglu(gate_up: Tensor) -> Tensor:
    return _SwiGLU.apply(gate_up.flatten(0, 1)).unflatten(0, gate_up.shape[:2])


@fused(kernels=1)
def _activate(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return silu(gate).mul_(up)


@fused(kernels=1)
def _input_gradient(gate_up: Tensor, grad_output: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return torch.cat([torch.ops.aten.silu_backward(grad_output * up, gate), silu(gate).mul_(grad_output)], dim=1)


@fused(kernels=1)
def weighted_swiglu(gate_up: Tensor, probabilities: Tensor) -> Tensor:
    """Also multiplies each row by its router probability."""
    return _activate.function(gate_up).mul_(probabilities)


@fused(kernels=2)
def weighted_swiglu_backward(
    gate_up: Tensor, probabilities: Tensor, grad_output: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output again, and the gradients of `gate_up` and of the probabilities."""
    hidden = _activate.function(gate_up)
    grad_probabilities = (grad_output.to(probabilities.dtype) * hidden).sum(dim=1, keepdim=True)
    grad_gate_up = _input_gradient.function(gate_up, grad_output.clone().mul_(probabilities))
    return hidden.mul_(probabilities), grad_gate_up, grad_probabilities


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        return _activate(gate_up)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        return _input_gradient(gate_up, gradients[0])
