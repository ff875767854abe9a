"""Turns a dense model into a mixture of experts that computes the same.

Every expert is a copy of the dense MLP and the router's chosen weights sum to 1, so the choice changes nothing at
first. The router is random, which sends the copies different tokens and lets them diverge in training.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_alive.base.errors import UserError
from megatron_alive.base.json_files import read_json, write_json
from megatron_alive.checkpoint.convert import (
    hf_tensors,
    new_model_folder,
    open_model,
    open_verified_weights,
    with_progress,
)
from megatron_alive.checkpoint.hf_writer import write_hf
from megatron_alive.models.architecture import Architecture
from megatron_alive.models.table import Weight, weights

SPARSE_TYPES = {"qwen3": "qwen3_moe", "llama": "mixtral"}
ROUTER_INIT_STD = 0.02


def upcycle(source: str, target: Path, overwrite: bool, experts: int, active: int, seed: int) -> None:
    """Writes an MoE with `experts` copies of each of the dense model's MLPs, of which a token uses `active`."""
    folder, dense = open_model(source)
    if dense.model_type not in SPARSE_TYPES:
        raise UserError(f"{folder} is a {dense.model_type} model. These can be upcycled: {', '.join(SPARSE_TYPES)}.")
    if experts < 2 or not 1 <= active <= experts:
        raise UserError(f"--experts is {experts} and --active {active}. Use 2 or more, and 1 to that many active.")
    sparse = replace(dense, model_type=SPARSE_TYPES[dense.model_type], experts=experts, active_experts=active)
    read_dense = open_verified_weights(folder)
    originals = {(weight.key, weight.index): weight for weight in weights(dense)}
    # The routers take the dtype of the first layer's norm, which is far cheaper to read than the embedding.
    _embedding, first_norm, *_ = weights(dense)
    dtype = read_dense(first_norm).dtype
    generator = torch.Generator().manual_seed(seed)

    def read_sparse(weight: Weight) -> Tensor:
        if weight.is_router:
            return (ROUTER_INIT_STD * torch.randn(weight.shape, generator=generator)).to(dtype)
        key = weight.key.replace("experts.experts.", "").replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
        if weight.is_expert:
            # safetensors refuses tensors that share memory.
            return read_dense(originals[key, weight.index[:1]]).clone()
        return read_dense(originals[key, weight.index])

    with new_model_folder(target, folder, overwrite) as partial, with_progress(read_sparse, sparse) as read:
        write_hf(partial, hf_tensors(sparse, read), folder, dtype=None)
        config = _sparse_config(read_json(partial / "config.json"), sparse)
        write_json(partial / "config.json", config)


def _sparse_config(config: dict[str, Any], architecture: Architecture) -> dict[str, Any]:
    # The two families have different defaults, so what the dense config left unsaid is spelled out.
    config = config | {
        "model_type": architecture.model_type,
        "head_dim": architecture.head_size,
        "num_key_value_heads": architecture.kv_heads,
        "rms_norm_eps": architecture.norm_epsilon,
        "rope_theta": architecture.rope["rope_theta"],
        "sliding_window": None,
        "num_experts_per_tok": architecture.active_experts,
    }
    if architecture.model_type == "mixtral":
        return config | {"architectures": ["MixtralForCausalLM"], "num_local_experts": architecture.experts}
    return config | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "num_experts": architecture.experts,
        "moe_intermediate_size": architecture.mlp_size,
        "norm_topk_prob": True,
    }
