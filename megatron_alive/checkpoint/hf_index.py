"""Finds every tensor of a Hugging Face folder from the files' headers, and checks that the model is whole."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from megatron_alive.base.errors import UserError
from megatron_alive.models.architecture import Architecture
from megatron_alive.models.table import hf_shapes
from megatron_alive.models.weight_files import (
    FLOAT_BYTES,
    HF_EMBEDDING,
    HF_HEAD,
    StoredTensor,
    prediction_layers,
    read_headers,
)

# A tensor in a layer's MLP or MoE block.
_IN_BLOCK = re.compile(r"(model\.layers\.\d+)\.(?:mlp|block_sparse_moe)\.(.+)")


def index_hf(folder: Path, architecture: Architecture) -> dict[str, StoredTensor]:
    """Returns where each tensor is stored, by its name in the weight table, whether experts are apart or fused."""
    left_out = prediction_layers(folder)
    headers = [stored for stored in read_headers(folder) if not stored.full_name.startswith(left_out)]
    found = {name: part for stored in headers for name, part in _unfuse(stored, architecture)}
    expected = hf_shapes(architecture)
    ignored = [name for name in found if name.endswith("rotary_emb.inv_freq")]
    if architecture.tied:
        ignored.append(HF_HEAD)
        if HF_HEAD in found:  # The one matrix may be stored under either name.
            found.setdefault(HF_EMBEDDING, found[HF_HEAD])
    present = [name for name in expected if name in found]
    unexpected = [name for name in found if name not in expected and name not in ignored]
    quantised = [name for name in found if found[name].dtype not in FLOAT_BYTES]
    faults = {
        "quantised tensors, which cannot be trained": quantised,
        "missing tensors": [name for name in expected if name not in found],
        "tensors that config.json does not explain": unexpected,
        "tensors whose shapes are not config.json's": [name for name in present if found[name].shape != expected[name]],
    }
    problems = [f"{folder} has {len(names)} {fault}, such as {names[0]}." for fault, names in faults.items() if names]
    if problems:
        raise UserError(*problems)
    return {name: found[name] for name in expected}


def has_usual_names(folder: Path) -> bool:
    """Tells whether the embedding is stored under its usual name. vLLM knows no other, although transformers does."""
    return any(stored.name == HF_EMBEDDING for stored in read_headers(folder))


def _unfuse(stored: StoredTensor, architecture: Architecture) -> Iterator[tuple[str, StoredTensor]]:
    """Yields a stored tensor under its name in the weight table, or each expert's part of it if it is fused.

    transformers 5 can store a layer's experts as two 3-D tensors, and then has names of its own for block and router.
    """
    names = architecture.family.moe
    in_block = _IN_BLOCK.fullmatch(stored.full_name)
    if not (names and in_block):
        yield stored.full_name, stored
        return
    layer_prefix, name = in_block.groups()
    block = f"{layer_prefix}.{names.block}"
    gate, up, down = names.gate_up_down
    fused: dict[str, tuple[str, ...]] = {"experts.gate_up_proj": (gate, up), "experts.down_proj": (down,)}
    if names.fused:
        fused |= dict(zip(names.fused, fused.values(), strict=True))
    if name not in fused or len(stored.shape) != 3:
        is_router = name in ("gate.weight", "router.weight")
        yield f"{block}.{names.router}.weight" if is_router else stored.full_name, stored
        return
    projections = fused[name]
    experts, fused_rows, columns = stored.shape
    rows = fused_rows // len(projections)
    for expert in range(experts):
        for number, projection in enumerate(projections):
            window = slice(expert, expert + 1), slice(number * rows, (number + 1) * rows)
            yield f"{block}.experts.{expert}.{projection}.weight", replace(stored, shape=(rows, columns), window=window)
