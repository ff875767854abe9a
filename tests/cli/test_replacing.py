"""A command replaces only what it can tell that it wrote, and never a model that it, or a run, needs."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from megatron_alive.checkpoint.fingerprint import model_fingerprint
from megatron_alive.checkpoint.lora_record import LoraRecord
from megatron_alive.checkpoint.manifest import weight_checksums, write_manifest
from megatron_alive.models.adapters import Lora
from megatron_alive.models.architecture import read_architecture
from megatron_alive.standalone.play import check_episodes_path

FIXTURE = Path(__file__).parents[1] / "released" / "format_1"
EPISODES = "run/episodes/step_000001.jsonl"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))


@pytest.fixture
def refused(alive):
    def contents():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.name != ".lock"}

    def run(*arguments):
        before = contents()
        status, _, errors = alive(*arguments)
        assert status == 2 and contents() == before, errors
        return errors

    return run


@pytest.mark.parametrize(
    "rest", [',"summary":"Rain."}', ',"tasks":["Summarise."]}', ',"tasks":[]}', ',"tasks":[{"text":"Why?"}]}', "cut"]
)
def test_play_leaves_a_corpus_that_begins_like_episodes(refused, rest):
    Path("news.jsonl").write_text(Path(EPISODES).read_text() + '{"document":"It rained."' + rest + "\n")
    assert "holds no episodes" in refused("play", "recipe.yaml", "--out=news.jsonl")


def test_play_replaces_episodes_unless_they_are_a_runs(refused):
    check_episodes_path(Path(shutil.copy(EPISODES, "played.jsonl")))
    assert "a run's episodes" in refused("play", "recipe.yaml", "--out", EPISODES)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("results.json", json.dumps({"results": {"gsm8k": {"acc": 0.5}}, "format_version": 1})),
        ("results.json", "[1, 2]"),
        ("results.json", json.dumps({"format_version": 99, "models": {}, "protocol": {}, "results": {}})),
        ("model/gsm8k.jsonl", "notes"),
        ("model/gsm8k.key.json", '{"A": "B"}'),
        ("model", "a file"),
    ],
)
def test_eval_leaves_what_another_program_wrote(refused, name, content):
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text(content)
    assert name in refused("eval", "model", "gsm8k", "--data=sums.jsonl", "--out=out")


def as_lora_checkpoint(folder, base):
    """Gives a checkpoint the manifest of LoRA's adapters. A refusal comes before any tensor is read."""
    base = Path(base).resolve()
    fingerprint = model_fingerprint(base, read_architecture(base))
    record = LoraRecord(Lora(4, 8, frozenset({"attention"})), "float32", str(base), fingerprint)
    shutil.copytree("run/checkpoints/step_000002", folder)
    write_manifest(Path(folder), checksums=weight_checksums(Path(folder)), **record.for_manifest())
    return folder


def test_a_base_is_not_replaced_nor_its_own_base(refused):
    as_lora_checkpoint("second", as_lora_checkpoint("first", "model"))
    Path("link").symlink_to("model")
    for source, out in [("first", "model"), ("first", "link"), ("second", "first"), ("second", "model")]:
        assert "the base model of" in refused("convert", "to-hf", source, out, "--overwrite")


def test_the_base_of_a_runs_export_is_not_replaced(refused):
    shutil.copytree("after_step_3", "run/hf")
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    Path("run/config.yaml").write_text(yaml.safe_dump(config | {"lora": {"rank": 4}}))
    assert "the base model of" in refused("convert", "to-megatron", "run/hf", "model", "--overwrite")


def test_a_runs_own_weights_are_not_replaced(refused):
    shutil.copytree("after_step_3", "run/hf")
    assert "is a run's own" in refused("convert", "to-hf", "model", "run/hf", "--overwrite")


def test_the_files_that_a_source_links_to_are_not_replaced(refused):
    Path("links").mkdir()
    for file in Path("model").iterdir():
        Path("links", file.name).symlink_to(file.resolve())
    assert "is being read" in refused("convert", "to-megatron", "links", "model", "--overwrite")
