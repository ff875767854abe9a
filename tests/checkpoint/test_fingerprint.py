"""A model is known by all that it computes with, and by nothing else."""

import json
import os
import shutil

import pytest
from safetensors.torch import save_file

from megatron_alive.checkpoint import fingerprint
from megatron_alive.checkpoint.fingerprint import has_fingerprint, model_fingerprint
from megatron_alive.models.architecture import read_architecture
from tests.support.models import edit_config, load_model, stored_tensors


def stored(folder):
    return model_fingerprint(folder, read_architecture(folder))


def is_known(folder, value):
    return has_fingerprint(folder, read_architecture(folder), value)


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny("qwen3_moe"), tmp_path / "model")


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])  # Granite's experts are stored fused.
def test_every_tensor_of_a_large_model_counts_although_little_of_it_is_read(tiny, tmp_path, monkeypatch, family):
    model = shutil.copytree(tiny(family), tmp_path / "model")
    size = (model / "model.safetensors").stat().st_size
    monkeypatch.setattr(fingerprint, "READ_BYTES", size // 100)
    monkeypatch.setattr(fingerprint, "WINDOW_BYTES", 16)
    pread, read = os.pread, []
    monkeypatch.setattr(os, "pread", lambda file, count, start: read.append(count) or pread(file, count, start))
    before, tensors = stored(model), stored_tensors(model)
    assert 0 < sum(read) < size / 50
    for name, tensor in tensors.items():
        changed = tensor.clone()
        (changed[-1, -len(changed[-1]) // 2 :] if tensor.dim() == 3 else changed).zero_()
        save_file(tensors | {name: changed}, model / "model.safetensors")
        assert not is_known(model, before), name


def test_every_value_of_a_small_model_counts(model):
    before, tensors = stored(model), stored_tensors(model)
    tensors["lm_head.weight"][-1, -1] += 1
    save_file(tensors, model / "model.safetensors")
    assert not is_known(model, before)


@pytest.mark.parametrize(
    "change", [{"rms_norm_eps": 1e-3}, {"norm_topk_prob": None}, {"max_position_embeddings": 99}, {"eos_token_id": 5}]
)
def test_what_changes_the_computation_counts(model, change):
    before = stored(edit_config(model, norm_topk_prob=True))
    assert not is_known(edit_config(model, **change), before)


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer_config.json", "tokenizer.json"])
def test_the_tokenizer_and_its_template_count(model, name):
    before = stored(model)
    (model / name).write_text((model / name).read_text().replace("<|", "<:"))
    assert not is_known(model, before)


def test_shards_and_notes_do_not_count(model, tmp_path):
    before, network = stored(model), load_model(model)
    (model / "model.safetensors").unlink()
    network.save_pretrained(tmp_path / "sharded", max_shard_size="100KB")
    for file in (tmp_path / "sharded").glob("model*"):
        shutil.move(file, model)
    assert len(json.loads((model / "model.safetensors.index.json").read_text())["weight_map"]) > 1
    assert is_known(edit_config(model, transformers_version="0", use_cache=False), before)


def test_a_checkpoints_config_counts_too(alive, model, tmp_path):
    assert alive("convert", "to-megatron", model, tmp_path / "first")[0] == 0
    before = stored(tmp_path / "first")
    assert is_known(shutil.copytree(tmp_path / "first", tmp_path / "copy"), before)
    assert not is_known(edit_config(tmp_path / "copy", rms_norm_eps=1e-3), before)
