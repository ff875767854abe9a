"""The quickstart, on the real SmolLM2."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from megatron_alive.records.folder import RunFolder
from megatron_alive.records.samples import read_samples
from tests.support.command import run_command
from tests.support.health import assert_healthy
from tests.support.models import load_model
from tests.support.ranks import actor_config, ranks

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_recipe_of_make_quickstart_from_a_wheel_plays_three_roles_and_measures_itself(tmp_path):
    """The wheel goes into an environment of its own, which borrows only the dependencies from this one."""
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    uv, source, home = Path(sys.executable).with_name("uv"), tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT, source, ignore=ignored)
    subprocess.run([uv, "build", "-q", "--python", sys.executable, "--out-dir", tmp_path, source], check=True)
    shutil.rmtree(source)
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, home], check=True)
    subprocess.run([uv, "pip", "install", "-q", "--python", home, "--no-deps", *tmp_path.glob("*.whl")], check=True)
    (next(home.glob("lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    assert "alive train equations\n" in (ROOT / "Makefile").read_text()
    settings = "equations", "run.steps=1", "eval.heldout_documents=8"
    output = run_command(tmp_path, "train", *settings, program=home / "bin" / "alive")
    assert all(word in output for word in ("Task:", "Solution:", "Critique:", "its paired 95% interval"))
    (step,) = assert_healthy(tmp_path / "runs/equations", 1)
    assert step["trained/constructor"] and step["trained/solver"] and step["reviewer/checked"]
    assert load_model(tmp_path / "runs/equations/best").num_parameters() == 134_515_008


@pytest.mark.extended
def test_the_recipe_for_any_text_trains_all_three_terms(tmp_path):
    settings = "quickstart", "paper", "run.steps=1", "run.record_samples=true", "checkpoint.every=0"
    output = run_command(tmp_path, "train", *settings)
    run = tmp_path / "runs" / "quickstart"
    assert all(word in output for word in ("Task:", "Solution:", "Critique:", str(run)))
    assert_healthy(run, 1)
    assert load_model(run / "hf").num_parameters() == 134_515_008
    samples = read_samples(RunFolder(run).samples_file(1), 2**31)
    with ranks(actor_config(run / "hf", "optimizer.lr=0")) as actor:
        for term in ("constructor", "solver", "fcp"):
            few = [sample for sample in samples if sample.term == term and sample.advantage != 0][:2]
            assert actor.train(few, 1)["grad_norm"] > 0


@pytest.mark.extended
def test_make_quickstart_improves_the_model(tmp_path):
    run_command(tmp_path, "train", "equations", patience=1800)
    assert RunFolder(tmp_path / "runs/equations").read_evaluations()[-1]["change"]["low"] > 0


@pytest.mark.extended
def test_smollm2_upcycled_to_an_moe(alive, tmp_path):
    assert alive("convert", "upcycle", SMOL, tmp_path / "moe", "--experts", 2, "--active", 1)[0] == 0
    small = [f"selfplay.{key}" for key in ("documents_per_step=2", "tasks_per_document=4", "solutions_per_task=2")]
    settings = ["model.path=moe", "objective.algorithm=gspo", "run.steps=2", "checkpoint.every=0", *small]
    # So small a step may have no usable task. With every solution reviewed, it has a gradient all the same.
    run_command(tmp_path, "train", "quickstart", "paper", *settings)
    assert_healthy(tmp_path / "runs" / "quickstart", 2)
