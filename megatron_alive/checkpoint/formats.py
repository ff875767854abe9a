"""Opens a model's weights in either format."""

from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from megatron_alive.checkpoint.architecture import read_architecture
from megatron_alive.checkpoint.distributed import MegatronReader
from megatron_alive.checkpoint.hf_index import Stored, index_hf
from megatron_alive.checkpoint.manifest import is_megatron, read_manifest
from megatron_alive.checkpoint.tensors import Read, join


def open_weights(folder: Path) -> Read:
    if is_megatron(folder):
        read_manifest(folder)
        return MegatronReader(folder)
    index = index_hf(folder, read_architecture(folder))
    return lambda weight: join(weight, [_read(index[name]) for name in weight.parts])


def _read(stored: Stored) -> Tensor:
    # Opened for each tensor: a file that stayed mapped would keep every page that was read.
    with safe_open(stored.file, "pt") as shard:
        return shard.get_slice(stored.name)[stored.window][0] if stored.window else shard.get_tensor(stored.name)
