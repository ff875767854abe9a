"""The closed loop, through the real command, torchrun and vLLM."""

import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from megatron_alive import load_config
from megatron_alive.preflight import preflight
from megatron_alive.report.samples import read_samples, sample_file
from tests.support.command import Command, babble, read_lines, run_command
from tests.support.models import assert_same_bits, load_model
from tests.support.ranks import actor_config, layout, ranks

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
METRICS = {
    "grad_norm", "loss/constructor", "loss/solver", "loss/fcp", "reward/constructor", "accuracy", "review_score",
    "entropy", "clipped", "rate/invalid", "rate/duplicate", "rate/cut_off", "rate/unreadable", "logprob_gap",
    "tokens/generated", "tokens/trained", "seconds/selfplay", "seconds/update", "seconds/publish",
}  # fmt: skip


def assert_healthy(run, steps):
    metrics = read_lines(run / "metrics.jsonl")
    assert [line["step"] for line in metrics] == list(range(1, steps + 1))
    for line in metrics:
        assert line.keys() >= METRICS
        assert line["grad_norm"] > 0
        assert line["logprob_gap"] < 1e-3
    assert all(any(line[key] is not None for line in metrics) for key in METRICS)
    return metrics


def test_an_moe_on_four_ranks_outlives_its_servers_and_resumes(alive, replay, tiny, tmp_path):
    sizes, run, steps = layout(tensor=2, expert=2, pipeline=2), tmp_path / "live", 9
    settings = [
        *babble(tmp_path, tiny("qwen3_moe", babbles=True)),
        "run.dir=live",
        f"run.steps={steps}",
        "run.record_samples=true",
    ]

    def reached(step):
        return lambda: len(read_lines(run / "metrics.jsonl")) >= step

    with Command(tmp_path, "train", *settings, *sizes, "rollout.servers=2", "rollout.timeout_seconds=30") as command:
        command.until(reached(1))
        dying, hanging = command.processes("serve")
        dying.kill()
        hanging.suspend()
        command.until(reached(3))
        for process in command.processes():  # Slurm signals every process.
            if process.pid == command.process.pid or "megatron_alive.actor" in process.cmdline():
                process.terminate()
        output = command.finish(128 + signal.SIGTERM)
    assert output.count("Restarting it") == 2
    stopped_at = len(read_lines(run / "metrics.jsonl"))
    assert [path.name for path in run.glob("checkpoints/*")] == [f"step_{stopped_at:06}"]

    changed = tmp_path / "changed.jsonl"
    changed.write_text((tmp_path / "corpus.jsonl").read_text().replace("nnn", "nno"))
    assert "The corpus is not the one" in alive("train", *settings, f"data.path={changed}")[2]

    assert f"after step {stopped_at}" in run_command(tmp_path, "train", *settings, *sizes)
    metrics = assert_healthy(run, steps)
    assert all(line["experts/max_load"] > 1 for line in metrics)
    assert any(line["clipped"] > 0 for line in metrics)

    # Ten documents, four a step: the resumed run crosses an epoch's end.
    documents = [line["document"] for path in sorted(run.glob("episodes/*")) for line in read_lines(path)]
    assert documents == [d.text for d in preflight(load_config(*settings)).corpus.documents(0, 4 * steps)]
    replay(*settings, *sizes, "run.replay=live", "run.dir=replayed", "run.record_samples=false")
    assert_same_bits(run / "hf", tmp_path / "replayed" / "hf")


def test_the_quickstart_from_a_wheel_trains_all_three_terms(tmp_path):
    """The wheel goes into an environment of its own, which borrows only the dependencies from this one."""
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    uv, source, home = Path(sys.executable).with_name("uv"), tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT, source, ignore=ignored)
    subprocess.run([uv, "build", "-q", "--python", sys.executable, "--out-dir", tmp_path, source], check=True)
    shutil.rmtree(source)
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, home], check=True)
    subprocess.run([uv, "pip", "install", "-q", "--python", home, "--no-deps", *tmp_path.glob("*.whl")], check=True)
    (next(home.glob("lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    settings = "quickstart", "run.steps=1", "run.record_samples=true", "checkpoint.every=0"
    output = run_command(tmp_path, "train", *settings, program=home / "bin" / "alive")
    run = tmp_path / "runs" / "quickstart"
    assert all(word in output for word in ("Task:", "Solution:", "Critique:", str(run)))
    assert_healthy(run, 1)
    assert load_model(run / "hf").num_parameters() == 134_515_008
    samples = read_samples(sample_file(run, 1), 2**31)
    with ranks(actor_config(run / "hf", "optimizer.lr=0")) as actors:
        for term in ("constructor", "solver", "fcp"):
            few = [sample for sample in samples if sample.term == term and sample.advantage != 0][:2]
            assert actors.train(few, 1)["grad_norm"] > 0


def test_smollm2_upcycled_to_an_moe(alive, tmp_path):
    assert alive("convert", "upcycle", SMOL, tmp_path / "moe", "--experts", 2, "--active", 1)[0] == 0
    small = [f"selfplay.{key}" for key in ("documents_per_step=2", "tasks_per_document=4", "solutions_per_task=2")]
    settings = ["model.path=moe", "objective.algorithm=gspo", "run.steps=2", "checkpoint.every=0", *small]
    run_command(tmp_path, "train", "quickstart", *settings)
    assert_healthy(tmp_path / "runs" / "quickstart", 2)
