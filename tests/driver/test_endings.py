"""However a run ends, its last sound step is saved. `replay` has six steps."""

import asyncio
import errno
import io
import random
import shutil
import signal
import sys
from pathlib import Path

import pytest

from megatron_alive.actor.control.group import RankGroup
from megatron_alive.checkpoint.lora_record import LoraRecord
from megatron_alive.driver.checkpoints import Checkpoints
from megatron_alive.driver.periodic_eval import PeriodicEvaluation
from megatron_alive.driver.policies import Policies
from megatron_alive.driver.rollouts import Rollouts
from megatron_alive.driver.sources import RecordedSource
from megatron_alive.evaluation.exposure import _training_of
from megatron_alive.records.folder import RunFolder
from megatron_alive.records.recorder import Recorder
from megatron_alive.records.saved_config import read_saved_settings
from tests.driver.test_resume import RUN, recorded, saved
from tests.support import reference
from tests.support.command import ALIVE, Command, read_lines, wait_for
from tests.support.models import assert_same_bits, load_model

pytestmark = pytest.mark.slow

# Every place at which the loop waits, or writes.
WAITS = [
    (Rollouts, "take"), (RecordedSource, "gather"), (Policies, "train"), (Rollouts, "publish"),
    (Recorder, "lost_patience"), (Checkpoints, "after_step"), (Checkpoints, "_write"),
    (PeriodicEvaluation, "answer"), (PeriodicEvaluation, "record"),
]  # fmt: skip
ERRORS = [ZeroDivisionError(), asyncio.CancelledError(), BrokenPipeError(), OSError(errno.EIO, "I/O"), SystemExit(3)]
SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP]


class ClosedPipe(io.TextIOBase):
    def write(self, _text):
        raise BrokenPipeError(errno.EPIPE, "Broken pipe")


def inject(monkeypatch, owner, name, fault):
    """Has the fault strike once, at the first call after this command has trained a step."""
    real, before, struck = getattr(owner, name), len(recorded()), []

    def faulty(*arguments, **options):
        if len(recorded()) > before and not struck:
            struck.append(True)
            if isinstance(fault, BaseException):
                raise fault
            elif fault is ClosedPipe:
                sys.stdout._stream = sys.stderr._stream = ClosedPipe()
                signal.raise_signal(signal.SIGINT)  # as when Ctrl-C ends `tee` too
            else:
                signal.raise_signal(fault)
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, faulty)
    return struck


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.extended) for seed in (1, 2, 3))])
def test_a_failure_at_each_point_where_the_loop_waits_loses_no_step(replay, alive, monkeypatch, tiny, seed):
    rng, faults = random.Random(seed), [*ERRORS, *SIGNALS, ClosedPipe]
    waits = rng.sample(WAITS, len(WAITS))
    steps = 3 * len(faults)
    reference.write_steps(Path("long"), [reference.make_samples(n, documents=1, tasks=1) for n in range(steps)])
    settings = f"model.path={tiny('qwen3')}", "model.dtype=float32", "run.replay=long", "run.tensorboard=false"
    for (owner, name), fault in zip(waits, rng.sample(faults, len(faults)), strict=True):
        every = 1 if name == "_write" else 0
        with monkeypatch.context() as patched:
            struck = inject(patched, owner, name, fault)
            try:
                status, *_ = alive("train", *settings, "run.dir=run", f"checkpoint.every={every}")
            except BaseException as error:
                assert type(error) is type(fault)
                status = 1
        assert struck and status != 0, (name, fault)
        assert saved()[-1] == recorded()[-1], (name, fault)
    assert alive("train", *settings, "run.dir=run")[0] == alive("train", *settings, "run.dir=unbroken")[0] == 0
    assert recorded() == list(range(1, steps + 1))
    assert_same_bits(Path("unbroken/hf"), RUN / "hf")


def test_an_exit_beside_a_save_lets_it_finish_and_starts_no_second_one(replay, monkeypatch):
    """SystemExit in any task cancels the loop's wait for the save, but not the save."""
    save, write, asked, writes = Checkpoints.save, Checkpoints._write, [], []

    def write_once_asked_again(*arguments, **options):
        writes.append(True)
        wait_for(lambda: len(asked) == 2)
        write(*arguments, **options)

    async def exit_during_the_save(_evaluation, step, is_last):
        while step and not writes:
            await asyncio.sleep(0.01)
        return sys.exit(3) if step else []

    monkeypatch.setattr(Checkpoints, "save", lambda *arguments: asked.append(True) or save(*arguments))
    monkeypatch.setattr(Checkpoints, "_write", write_once_asked_again)
    monkeypatch.setattr(PeriodicEvaluation, "answer", exit_during_the_save)
    with pytest.raises(SystemExit):
        replay("checkpoint.every=1")
    assert (recorded(), saved(), len(writes)) == ([1], [1], 1)


def test_a_second_ctrl_c_does_not_wait_for_a_save(replay, monkeypatch):
    take = Rollouts.take

    def take_or_interrupt(rollouts):
        if recorded():
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
        return take(rollouts)

    monkeypatch.setattr(Rollouts, "take", take_or_interrupt)
    replay("checkpoint.every=0", status=128 + signal.SIGINT)
    assert (recorded(), saved()) == ([1], [])


@pytest.mark.gpu_path
def test_an_export_that_fails_leaves_a_checkpoint_even_if_none_was_asked_for(replay, monkeypatch):
    export = RankGroup.export
    with monkeypatch.context() as patched:  # Rank 0 then fails before it has taken the other's shards.
        patched.setattr(RankGroup, "export", lambda ranks, folder, _assets: export(ranks, folder, Path("/absent")))
        replay("checkpoint.every=0", "run.steps=2", "parallel.tensor=2", status=2)
    assert saved() == [2]


def test_a_run_whose_reader_leaves_finishes(replay, tiny, tmp_path):
    train = f"{ALIVE} train model.path={tiny('qwen3')} model.dtype=float32 run.replay=recorded run.dir=run"
    with Command(tmp_path, "-c", f"set -o pipefail; {train} 2>&1 | head -n 1", program="bash") as command:
        command.finish(0)
    assert (RUN / "hf/.exported").read_text() == "6"


def test_weights_that_diverge_displace_neither_a_checkpoint_nor_the_export(replay, monkeypatch):
    settings = "checkpoint.every=1", "checkpoint.keep=1", "checkpoint.snapshot_every=1"
    replay(*settings, "run.steps=2")
    shutil.copytree(RUN / "hf", "good")
    too_fast = "optimizer.lr=1e30", "run.accept_changes=true"
    output = replay(*settings, *too_fast, status=1)
    assert "Step 3: the weights have diverged" in output and "last sound checkpoint is of step 2" in output
    assert (saved(), saved("snapshots")) == ([2], [1, 2]) and read_lines(RUN / "metrics.jsonl")[-1]["diverged"]
    assert_same_bits(Path("good"), RUN / "hf")

    with monkeypatch.context() as patched:  # as the earlier releases did
        patched.setattr(RankGroup, "has_sound_weights", lambda _: True)
        replay(*settings, *too_fast, "checkpoint.keep=9", "run.steps=4")
    shutil.rmtree(RUN / "hf")
    output = replay("run.accept_changes=true", "run.steps=4")
    assert "its weights have diverged" in output and "Resuming after step 2" in output
    assert saved("snapshots") == [1, 2]
    assert all(weight.abs().max() < 10 for weight in load_model(RUN / "hf").parameters())


def test_a_run_saves_and_exports_although_its_model_is_deleted_meanwhile(replay, tiny, monkeypatch):
    shutil.copytree(tiny("qwen3"), "model")
    take = Rollouts.take

    def take_without_the_model(rollouts):
        shutil.rmtree("model", ignore_errors=True)
        return take(rollouts)

    monkeypatch.setattr(Rollouts, "take", take_without_the_model)
    replay("model.path=model", "run.steps=2")
    assert saved() == [2] and (RUN / "hf/tokenizer.json").exists() and load_model(RUN / "hf")
    assert not list(RUN.glob(".start/*/*.safetensors"))


@pytest.mark.parametrize(
    ("model", "more"), [("checkpoints/step_000002", "objective.solver_kl=0.1"), ("hf", "lora.rank=2")]
)
def test_a_run_outlives_the_other_runs_model_that_it_began_from(replay, alive, model, more):
    parent = "run.dir=parent", "checkpoint.keep=1"
    replay(*parent, "run.steps=2")
    child = f"model.path=parent/{model}", more
    replay(*child, "run.steps=4", "run.dir=unbroken")
    replay(*child, "run.steps=2")
    replay(*parent, "run.steps=4")  # This prunes the checkpoint, and replaces the export.

    assert "Resuming after step 2" in replay(*child, "run.steps=4")
    assert_same_bits(Path("unbroken/hf"), RUN / "hf")
    # Whether documents were held out of its starting weights is still asked of the run that trained those.
    named = Path(read_saved_settings(RunFolder(RUN))["model.path"])
    assert ".start" in named.parts and _training_of(named).run.path == Path("parent").resolve()
    RUN.rename("moved")
    assert alive("convert", "to-hf", "moved/checkpoints/step_000004", "converted")[0] == 0
    assert_same_bits(Path("unbroken/hf"), Path("converted"))


def test_an_adapter_names_a_base_in_the_hubs_cache_by_its_name():
    def public(base):
        return LoraRecord(None, "float32", base, "").public_base

    assert public("/shared/hub/models--Qwen--Qwen3-8B-Base/snapshots/49e3418f") == "Qwen/Qwen3-8B-Base"
    assert public("/shared/models/mine") == "/shared/models/mine"
