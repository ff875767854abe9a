"""Matrix products whose results are not rounded to bfloat16, and those of all a layer's experts at once."""

from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from megatron_alive.actor.torch_layers.fusion import fused
from megatron_alive.actor.transfer import to_device

# The grouped kernel wants each row of a matrix to start at a multiple of 16 bytes.
GROUPED_ALIGNMENT = 8


def float32_product(left: Tensor, right: Tensor) -> Tensor:
    if left.dtype == torch.float32:
        return left @ right
    return torch.mm(left, right, out_dtype=torch.float32)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left @ right` to the float32 `total`, within the product."""
    if left.dtype == torch.float32:
        total.addmm_(left, right)
    else:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


@fused(kernels=1)
def _add(total: Tensor, addend: Tensor) -> None:
    total.add_(addend)


class GroupedProducts:
    """Multiplies rows that are sorted by expert, each by its own expert's matrix, in one kernel."""

    def __init__(self, counts: list[int], device: torch.device) -> None:
        self._ends = to_device(np.cumsum(counts, dtype=np.int32), device)

    def multiply(self, rows: Tensor, matrices: Tensor) -> Tensor:
        return grouped_mm(rows, matrices, offs=self._ends)

    def weight_gradient(self, grad_output: Tensor, inputs: Tensor) -> Tensor:
        return grouped_mm(grad_output.T, inputs, offs=self._ends)

    def add_weight_gradient(self, total: Tensor, grad_output: Tensor, inputs: Tensor) -> None:
        _add(total.flatten(0, 1), self.weight_gradient(grad_output, inputs).flatten(0, 1))


class SeparateProducts:
    """The same with a product for each expert. Without a grouped kernel torch does that too, with more copies."""

    def __init__(self, counts: list[int]) -> None:
        self._rows = [slice(start, end) for start, end in pairwise(accumulate(counts, initial=0))]

    def multiply(self, rows: Tensor, matrices: Tensor) -> Tensor:
        output = rows.new_empty(len(rows), matrices.shape[2])
        for own, matrix in zip(self._rows, matrices, strict=True):
            torch.mm(rows[own], matrix, out=output[own])
        return output

    def weight_gradient(self, grad_output: Tensor, inputs: Tensor) -> Tensor:
        gradient = inputs.new_empty(len(self._rows), grad_output.shape[1], inputs.shape[1])
        for own, matrix in zip(self._rows, gradient, strict=True):
            torch.mm(grad_output[own].T, inputs[own], out=matrix)
        return gradient

    def add_weight_gradient(self, total: Tensor, grad_output: Tensor, inputs: Tensor) -> None:
        for own, matrix in zip(self._rows, total, strict=True):
            add_product(matrix, grad_output[own].T, inputs[own])


ExpertProducts = GroupedProducts | SeparateProducts


def expert_products(counts: list[int], weight: Tensor, has_grouped_kernel: bool) -> ExpertProducts:
    """Returns the faster kind for experts that get so many rows each, and whose weights are like this stack."""
    is_aligned = all(size % GROUPED_ALIGNMENT == 0 for size in weight.shape[1:])
    if has_grouped_kernel and weight.dtype == torch.bfloat16 and is_aligned and any(counts):
        return GroupedProducts(counts, weight.device)
    return SeparateProducts(counts)
