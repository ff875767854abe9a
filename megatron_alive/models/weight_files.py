"""Finds the safetensors files of a Hugging Face folder as transformers does, and the tensors in them."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from megatron_alive.base.errors import UserError
from megatron_alive.base.json_files import read_json
from megatron_alive.base.terminal import warn
from megatron_alive.models.locate import config_file

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARD_BYTES = 2**30  # the most that we write into one file
# The key with which a config.json may name another file or index than those two.
NAMED_WEIGHTS = "transformers_weights"
HF_EMBEDDING = "model.embed_tokens.weight"
HF_HEAD = "lm_head.weight"
PREDICTION_LAYER_KEYS = ("num_nextn_predict_layers", "num_mtp_layers")
COMPARED_ROWS = 4096
FLOAT_BYTES = {"F32": 4, "BF16": 2, "F16": 2}


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    window: tuple[slice, ...] = ()  # its place in a tensor that holds all of a layer's experts

    @property
    def full_name(self) -> str:
        """Returns its name in the whole model. A model that was saved without its head stores no `model.` prefix."""
        return f"model.{self.name}" if self.name.startswith(("embed_tokens.", "layers.", "norm.")) else self.name

    @property
    def size_in_bytes(self) -> int:
        return math.prod(self.shape) * FLOAT_BYTES[self.dtype]


def read_headers(folder: Path) -> Iterator[StoredTensor]:
    """Yields every stored tensor, and raises if a file is missing or cut short."""
    for file in _shard_files(folder):
        try:
            with safe_open(file, "numpy") as shard:
                for name in shard.keys():  # noqa: SIM118
                    header = shard.get_slice(name)
                    yield StoredTensor(file, name, tuple(header.get_shape()), header.get_dtype())
        except (SafetensorError, OSError) as error:
            raise UserError(f"{file} is truncated or damaged ({error}). Download or copy it again.") from None


def byte_ranges(file: Path, tensors: Mapping[str, StoredTensor]) -> dict[str, range]:
    """Returns where in their file these tensors lie, which safetensors' own reader does not tell."""
    with file.open("rb") as content:
        header = json.loads(content.read(int.from_bytes(content.read(8), "little")))
        data_start = content.tell()
    ranges = {}
    for name, stored in tensors.items():
        start = data_start + header[stored.name]["data_offsets"][0]
        if stored.window:
            (experts, rows), (_, all_rows, columns) = stored.window, header[stored.name]["shape"]
            start += (experts.start * all_rows + rows.start) * columns * FLOAT_BYTES[stored.dtype]
        ranges[name] = range(start, start + stored.size_in_bytes)
    return ranges


def stores_own_head(folder: Path) -> bool:
    """Tells whether the folder stores an output head that differs from its embedding.

    transformers keeps such a head even if config.json says that the two are tied.
    """
    try:
        stored = {tensor.full_name: tensor for tensor in read_headers(folder)}
    except UserError:  # A config may come without weights. Whoever needs them reports what is wrong.
        return False
    if HF_HEAD not in stored or HF_EMBEDDING not in stored:
        return False
    return not _are_equal(stored[HF_HEAD], stored[HF_EMBEDDING])


def prediction_layers(folder: Path) -> tuple[str, ...]:
    """Returns how the names begin of the layers after the last, which serve speculative decoding and are left out."""
    config = read_json(config_file(folder))
    count = next((config[key] for key in PREDICTION_LAYER_KEYS if config.get(key)), 0)
    return tuple(f"model.layers.{config['num_hidden_layers'] + number}." for number in range(count))


def warn_of_prediction_layers(folder: Path) -> None:
    if prefixes := prediction_layers(folder):
        warn(
            f"{folder} has layers for multi-token prediction: {', '.join(f'{prefix}*' for prefix in prefixes)}. "
            "They are not trained, and are left out of checkpoints and exports."
        )


def _shard_files(folder: Path) -> list[Path]:
    """Returns the model's safetensors files, and raises if any is missing."""
    named = read_json(folder / "config.json").get(NAMED_WEIGHTS)
    candidates = [str(named)] if named else [SINGLE_FILE, INDEX]
    entry = next((folder / name for name in candidates if (folder / name).exists()), None)
    if entry is None:
        raise UserError(f"{folder} has no {' and no '.join(candidates)}. Weights must be in safetensors files.")
    if entry.suffix != ".json":
        return [entry]
    weight_map = read_json(entry).get("weight_map")
    if not isinstance(weight_map, dict):
        raise UserError(f"{entry} has no weight_map.")
    names = sorted(set(map(str, weight_map.values())))
    missing = [name for name in names if not (folder / name).is_file()]
    if missing:
        raise UserError(f"{folder} lacks {len(missing)} of its {len(names)} shards: {', '.join(missing[:5])}.")
    return [folder / name for name in names]


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    """Compares the values of two matrices, some rows at a time."""
    if first.shape != second.shape:
        return False
    with safe_open(first.file, "pt") as first_file, safe_open(second.file, "pt") as second_file:
        first_rows, second_rows = first_file.get_slice(first.name), second_file.get_slice(second.name)
        for start in range(0, first.shape[0], COMPARED_ROWS):
            rows = slice(start, min(start + COMPARED_ROWS, first.shape[0]))
            if not first_rows[rows].float().equal(second_rows[rows].float()):
                return False
    return True
