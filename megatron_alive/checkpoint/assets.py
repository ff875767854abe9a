"""A model's files other than its weights."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from megatron_alive.base.json_files import read_json, write_json
from megatron_alive.models.locate import ASSETS
from megatron_alive.models.weight_files import NAMED_WEIGHTS, PREDICTION_LAYER_KEYS, stores_own_head
from megatron_alive.text.tokenizer import eos_ids


def asset_names(folder: Path) -> list[str]:
    """Returns the paths, within the folder, of its config, tokenizer and chat templates."""
    return sorted({str(path.relative_to(folder)) for pattern in ASSETS for path in folder.glob(pattern)})


def copy_assets(source: Path, target: Path, dtype: str | None) -> None:
    """Copies the config, tokenizer and chat templates. The copied config describes the weights as we write them."""
    for name in asset_names(source):
        (target / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, target / name)
    original = read_json(source / "config.json")
    config = {key: value for key, value in original.items() if key != NAMED_WEIGHTS}
    if config.get("tie_word_embeddings") and stores_own_head(source):
        config["tie_word_embeddings"] = False
    config |= {key: 0 for key in PREDICTION_LAYER_KEYS if config.get(key)}
    if dtype:
        # transformers has renamed `torch_dtype` to `dtype`, and a config may have either or both.
        keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"]
        config |= dict.fromkeys(keys, dtype)
    if config != original:
        write_json(target / "config.json", config)


def link_or_copy(source: str, target: str) -> None:
    """Nothing rewrites a file of weights, so on one disk two runs can share it. Either may then delete its own."""
    if source.endswith((".distcp", ".safetensors")):
        with suppress(OSError):
            return os.link(source, target)
    shutil.copyfile(source, target)


def add_stop_ids(folder: Path, stop_ids: Iterable[int]) -> None:
    """Makes generation_config.json list these end tokens too, so that transformers and vLLM stop at them."""
    file = folder / "generation_config.json"
    if file.exists():
        generation = read_json(file)
    else:  # transformers takes these from config.json only while there is no such file.
        config = read_json(folder / "config.json")
        generation = {key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in config}
    listed = eos_ids(generation)
    if added := sorted(set(stop_ids) - set(listed)):
        write_json(file, generation | {"eos_token_id": listed + added})
