"""Lets vLLM's PyPI wheel serve on a CPU. The plugin imports this only where there is no GPU."""

import os
from typing import Any
from unittest.mock import patch

import torch
from vllm.platforms.cpu import CpuPlatform

from megatron_alive.base.cpu_products import use_faster_products
from megatron_alive.rollout.vllm_plugin import KERNELS_VARIABLE

FEW_ROWS = 256


class CompiledCpuPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        torch.ops.load_library(os.environ[KERNELS_VARIABLE])
        # The library is built for AVX2, and vLLM would otherwise ask it for the kernels of AMX and AVX-512.
        torch.cpu._is_amx_tile_supported = lambda: False
        torch.cpu._is_avx512_bf16_supported = lambda: False

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        # On x86 vLLM demands triton-cpu, which the standalone runner never calls.
        with patch("vllm.triton_utils.HAS_TRITON", True):
            super().check_and_update_config(vllm_config)
        # vLLM spawns its engine and workers so that libraries can be preloaded for binding threads, which we do not
        # use. Forked ones need not import everything again.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"


def multiply_few_rows_faster() -> None:
    """Puts the weight first in products with few rows.

    Our kernel library lacks vLLM's oneDNN products, and torch's own is slow unless the larger matrix comes first.
    """
    from vllm.model_executor.layers import utils

    use_faster_products()
    plain = utils.cpu_unquantized_gemm

    def multiply(layer: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        if not (inputs.dtype == torch.float32 and inputs.dim() == 2 and 1 < len(inputs) <= FEW_ROWS):
            return plain(layer, inputs, weight, bias)
        product = weight @ inputs.T if bias is None else torch.addmm(bias[:, None], weight, inputs.T)
        return product.T.contiguous()

    utils.cpu_unquantized_gemm = multiply


def repack_experts_after_updates() -> None:
    """Packs the experts' weights again after each weight sync.

    The CPU's MoE kernel packs its weights only when it is made, and would read updated ones as if packed.
    """
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

    set_up = UnquantizedFusedMoEMethod._setup_kernel

    def set_up_and_repack(method: Any, layer: Any, *arguments: Any, **options: Any) -> None:
        is_update = method.moe_kernel is not None
        set_up(method, layer, *arguments, **options)
        if is_update:
            method.moe_kernel.fused_experts.process_weights_after_loading(layer)

    UnquantizedFusedMoEMethod._setup_kernel = set_up_and_repack


def rotate_flat_heads() -> None:
    """Gives the CPU's rotary kernel one row for each token, which it takes for granted.

    Latent attention hands it an axis of heads too, and it would silently rotate the wrong elements.
    """
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

    rotate = RotaryEmbedding.forward_cpu

    def rotate_flat(rotary: Any, positions: torch.Tensor, query: torch.Tensor, key: Any = None) -> Any:
        if query.dim() == 2:
            return rotate(rotary, positions, query, key)
        flat_query, flat_key = rotate(rotary, positions, query.flatten(1), key.flatten(1))
        return flat_query.view(query.shape), flat_key.view(key.shape)

    RotaryEmbedding.forward_cpu = rotate_flat
