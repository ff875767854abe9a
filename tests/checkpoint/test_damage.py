"""A checkpoint is checked wherever it is read, and so is its manifest."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from megatron_alive.checkpoint import manifest
from megatron_alive.checkpoint.convert import to_megatron
from megatron_alive.checkpoint.fingerprint import checked_weight_files, model_fingerprint
from megatron_alive.checkpoint.manifest import (
    DamagedCheckpoint,
    read_manifest,
    verify_checkpoint,
    weight_checksums,
    write_manifest,
)
from megatron_alive.config.layout import PLAIN_SERVERS
from megatron_alive.config.schema import CheckpointConfig
from megatron_alive.driver.policies import Policies, Policy
from megatron_alive.driver.resuming import resume
from megatron_alive.models.architecture import read_architecture
from megatron_alive.records.folder import RunFolder, step_name
from megatron_alive.standalone.serving import open_local_model

RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture
def checkpoint(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    to_megatron(str(tiny("qwen3")), tmp_path / "saved", overwrite=False)
    return tmp_path / "saved"


def flip_a_bit(file, at):
    content = bytearray(file.read_bytes())
    content[content.index(at) if at else len(content) // 3] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "at"),
    [
        ("__1_0.distcp", None),
        (".metadata", None),
        ("config.json", b"500.0"),
        ("chat_template.jinja", b"assistant"),
        ("alive.json", b"files"),
    ],
)
def test_one_flipped_bit_is_found_by_every_reader(alive, tiny, checkpoint, name, at):
    architecture = read_architecture(checkpoint)
    flip_a_bit(checkpoint / name, at)
    for command in (["to-hf", checkpoint, "o"], ["upcycle", checkpoint, "o"], ["verify", tiny("qwen3"), checkpoint]):
        status, _, errors = alive("convert", *command)
        assert status == 2
        assert f"{name} is damaged" in errors
    for read in (
        model_fingerprint,
        checked_weight_files,
        lambda folder, _: open_local_model(str(folder), PLAIN_SERVERS),
    ):
        with pytest.raises(DamagedCheckpoint, match=f"{name} is damaged"):
            read(checkpoint, architecture)


def test_each_file_is_read_once_for_its_checksum(alive, checkpoint, monkeypatch):
    checksum, read = manifest.checksum, []
    monkeypatch.setattr(manifest, "checksum", lambda path: read.append(path.name) or checksum(path))
    assert alive("convert", "to-hf", checkpoint, "out")[0] == 0
    assert sorted(read) == sorted({path.name for path in checkpoint.iterdir()} - {"alive.json", "metadata.json"})


def resumed_step(checkpoint, change, has_own_checksum):
    """Resumes a run with steps 3 and 7, after changing the text of the later manifest. Its ranks are a stand-in."""
    run = RunFolder("run")
    for step in (3, 7):
        folder = Path(shutil.copytree(checkpoint, run.checkpoints / step_name(step)))
        state = {"step": step, "documents": 8 * step, "updates": step, "frozen_router": False, "save_seconds": 0.5}
        write_manifest(folder, checksums=weight_checksums(folder), **state)
    saved = json.loads((folder / "alive.json").read_text())
    if not has_own_checksum:
        del saved["manifest_checksum"], saved["asset_checksums"]
        saved["format_version"] = 1
    (folder / "alive.json").write_text(json.dumps(saved).replace(*change, 1))
    ranks = SimpleNamespace(checksums=weight_checksums, load=lambda *_: None, has_sound_weights=lambda: True)
    ranks.settings = SimpleNamespace(lora=None, freeze_router=False)
    policy = Policy(SimpleNamespace(model=SimpleNamespace(name="")), SimpleNamespace(ranks=ranks), None)
    return resume(run, Policies([policy]), CheckpointConfig(), 0, False).progress.step


@pytest.mark.parametrize("has_own_checksum", [True, False])
@pytest.mark.parametrize(
    ("change", "step"),
    [
        (("", ""), 7),
        (('"step": 7', '"step": 8'), 3),
        (('"step": 7', '"step": 7.0'), 3),
        (('"documents": 56', '"documents": "56"'), 3),
        (('"documents": 56', '"documents": -56'), 3),
        (('"updates"', '"upeates"'), 3),
        (('"format_version"', '"format_versiom"'), 3),
        (('"checksums"', '"checksum"'), 3),
        (('"files": {', '"files": [], "others": {'), 3),
        (('".metadata"', '".metadatb"'), 3),
    ],
)
def test_a_changed_manifest_gives_way_to_the_checkpoint_before(checkpoint, change, step, has_own_checksum):
    assert resumed_step(checkpoint, change, has_own_checksum) == step


@pytest.mark.parametrize("change", [('"documents": 56', '"documents": 57'), ("manifest_checksum", "manifest_checksun")])
def test_a_manifests_own_checksum_finds_what_its_form_does_not(checkpoint, change):
    assert resumed_step(checkpoint, change, has_own_checksum=True) == 3


@pytest.mark.parametrize("release", ["format_1", "format_1_last"])
def test_a_released_manifest_of_format_1_is_read_as_format_2_and_is_still_checked(tmp_path, release):
    folder = shutil.copytree(RELEASED / release / "run/checkpoints/step_000002", tmp_path / "step")
    text = (folder / "alive.json").read_text()
    saved, read = json.loads(text), read_manifest(folder)
    assert (saved["format_version"], read.pop("format_version")) == (1, 2)
    assert read.pop("asset_checksums") == saved.get("asset_checksums", {})
    del read["manifest_checksum"]
    assert read == {key: saved[key] for key in read} and read["documents"] == 4
    verify_checkpoint(folder)
    (folder / "alive.json").write_text(text.replace('"documents": 4', '"documents": -4'))
    with pytest.raises(DamagedCheckpoint, match=r"alive\.json is damaged"):
        read_manifest(folder)


@pytest.mark.parametrize("lost", [["manifest_checksum"], ["manifest_checksum", "asset_checksums"]])
def test_a_manifest_of_format_2_that_lost_its_checksums_is_not_taken_for_an_old_one(checkpoint, lost):
    saved = json.loads((checkpoint / "alive.json").read_text())
    (checkpoint / "alive.json").write_text(json.dumps({key: saved[key] for key in saved if key not in lost}))
    with pytest.raises(DamagedCheckpoint, match=r"alive\.json is damaged"):
        read_manifest(checkpoint)
