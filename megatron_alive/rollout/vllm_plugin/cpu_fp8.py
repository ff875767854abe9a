"""The FP8 products for a server on a CPU, in torch. vLLM's need AMX, and our library lacks them.

They widen the weights at each call, so they show what FP8 does to a model and save no time.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.kernels.linear.scaled_mm.cpu import CPUFp8BlockScaledMMKernel
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig


def replace_fp8_kernels() -> None:
    """Choosing the kernels, quantising and loading stay vLLM's."""
    CPUFp8BlockScaledMMKernel.is_supported = classmethod(lambda *_, **__: (True, None))
    OnlineQuantizationConfig.get_supported_act_dtypes = classmethod(lambda _: [torch.bfloat16, torch.float32])
    cpu_moe.CPUExpertsFp8._supports_current_device = staticmethod(lambda: True)
    setattr(torch.ops._C, "convert_weight_packed", lambda weight: weight.data)  # noqa: B010
    setattr(torch.ops._C, "fp8_scaled_mm_cpu", _multiply)  # noqa: B010
    cpu_moe.fused_experts_cpu = _run_experts


def _widened(values: Tensor, scales: Tensor, block: list[int]) -> Tensor:
    rows, columns = values.shape
    return values.float() * scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :columns]


def _multiply(
    inputs: Tensor, values: Tensor, scales: Tensor, block: list[int], bias: Tensor | None, dtype: torch.dtype, *_: Any
) -> Tensor:
    return F.linear(inputs.float(), _widened(values, scales, block), None if bias is None else bias.float()).to(dtype)


def _run_experts(
    output: Tensor, inputs: Tensor, gate_up: Tensor, down: Tensor, shares: Tensor, chosen: Tensor, *options: Any
) -> None:
    _method, gate_up_scales, down_scales, _, _, block, *_ = options
    total = torch.zeros(output.shape)
    for expert in chosen.unique().tolist():
        tokens, places = (chosen == expert).nonzero(as_tuple=True)
        gate, up = (inputs[tokens].float() @ _widened(gate_up[expert], gate_up_scales[expert], block).T).chunk(2, -1)
        outputs = (F.silu(gate) * up) @ _widened(down[expert], down_scales[expert], block).T
        total.index_add_(0, tokens, outputs * shares[tokens, places, None])
    output.copy_(total)
