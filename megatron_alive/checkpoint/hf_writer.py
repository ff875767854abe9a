"""Writes a Hugging Face folder, or a PEFT adapter, from a stream of tensors."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from megatron_alive.base.json_files import write_json
from megatron_alive.checkpoint.assets import copy_assets
from megatron_alive.models.adapters import Lora
from megatron_alive.models.locate import ADAPTER_CONFIG
from megatron_alive.models.table import ROUTER_BIAS
from megatron_alive.models.tensors import Stacks, buckets
from megatron_alive.models.weight_files import INDEX, SHARD_BYTES, SINGLE_FILE

ADAPTER_WEIGHTS = "adapter_model.safetensors"


def write_hf(folder: Path, tensors: Iterator[tuple[str, Tensor]], assets: Path, dtype: str | None) -> None:
    """Writes the tensors, with the config and tokenizer from the folder `assets`. A `dtype` of None keeps their own."""
    copy_assets(assets, folder, dtype)
    torch_dtype = getattr(torch, dtype) if dtype else None

    def to_host(name: str, tensor: Tensor) -> Tensor:
        return tensor.to("cpu", None if name.endswith(ROUTER_BIAS) else torch_dtype)

    on_host = ((name, to_host(name, tensor)) for name, tensor in tensors)
    shards: list[list[str]] = []
    size = 0
    for bucket in buckets(on_host, SHARD_BYTES):
        save_file(bucket, folder / f"{len(shards)}.safetensors", metadata={"format": "pt"})
        shards.append(list(bucket))
        size += sum(tensor.nbytes for tensor in bucket.values())
    _name_shards(folder, shards, size)


def _name_shards(folder: Path, shards: list[list[str]], size: int) -> None:
    """Gives the files their final names, which include their count, and writes the index if there are several."""
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = SINGLE_FILE if len(shards) == 1 else f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / f"{number}.safetensors").rename(folder / file)
        shutil.copymode(folder / "config.json", folder / file)  # safetensors makes its files private
        weight_map |= dict.fromkeys(names, file)
    if len(shards) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": weight_map})


def write_peft(folder: Path, stacks: Stacks, lora: Lora, base: str) -> None:
    """Writes LoRA's factors as an adapter that PEFT loads."""
    tensors: dict[str, Tensor] = {}
    linear_layers, expert_tensors = set(), set()
    for (weight, *_), stack in stacks:
        (name,) = weight.parts
        module, _, factor = name.rpartition(".")
        if weight.is_expert:
            expert_tensors.add(module)
            # PEFT wraps the experts' module once for each of its two tensors, and `gate_up_proj` is the inner one.
            module = module.replace(".gate_up_proj", ".base_layer").removesuffix(".down_proj")
        else:
            linear_layers.add(module)
        # It lays the experts' A one below the other, and interleaves the columns of their B.
        matrix = stack.flatten(0, 1) if factor == "lora_A" else stack.permute(1, 2, 0).flatten(1)
        tensors[f"base_model.model.{module}.{factor}.weight"] = matrix.contiguous().cpu()
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": sorted(linear_layers),
        "target_parameters": sorted(expert_tensors) or None,
    }
    write_json(folder / ADAPTER_CONFIG, config)
    save_file(tensors, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
    shutil.copymode(folder / ADAPTER_CONFIG, folder / ADAPTER_WEIGHTS)  # safetensors makes its files private
