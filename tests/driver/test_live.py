"""The closed loop, through the real command, torchrun and vLLM."""

import signal
import time

import pytest

from megatron_alive import load_config
from megatron_alive.driver.preflight import preflight
from megatron_alive.records.folder import RunFolder
from tests.support.command import Command, babble, read_lines, run_command
from tests.support.health import assert_healthy
from tests.support.models import assert_same_bits
from tests.support.overlap import Events
from tests.support.ranks import fork_the_drivers_ranks, layout

pytestmark = pytest.mark.slow


def test_an_moe_on_four_ranks_outlives_its_servers_and_resumes(alive, replay, tiny, vllm_python, tmp_path):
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

    # With forked ranks and a forked server. The headline recipe's test resumes through the real command.
    status, output, errors = alive("train", *settings, *sizes, f"rollout.python={vllm_python}")
    assert status == 0 and f"after step {stopped_at}" in output + errors, errors
    metrics = assert_healthy(run, steps)
    assert all(line["experts/max_load"] > 1 for line in metrics)
    assert any(line["clipped"] > 0 for line in metrics)

    # Ten documents, four a step: the resumed run crosses an epoch's end.
    documents = [line["document"] for path in sorted(run.glob("episodes/*")) for line in read_lines(path)]
    assert documents == [d.text for d in preflight(load_config(*settings)).corpus.documents(0, 4 * steps)]
    replay(*settings, *sizes, "run.replay=live", "run.dir=replayed", "run.record_samples=false")
    assert_same_bits(run / "hf", tmp_path / "replayed" / "hf")


@pytest.mark.extended
def test_stopping_or_killing_any_process_ends_in_a_recovery_or_a_clear_error(tiny, tmp_path):
    """The test above does so to servers, and test_faults.py kills a rank."""
    run = tmp_path / "live"
    settings = [
        *babble(tmp_path, tiny("qwen3", babbles=True)), *layout(data=2), "run.dir=live", "checkpoint.every=1",
        "selfplay.documents_per_step=2", "rollout.timeout_seconds=15", "actor.timeout_seconds=20",
    ]  # fmt: skip

    def steps():
        return [line["step"] for line in read_lines(run / "metrics.jsonl")]

    def goes_on(command):
        reached = len(steps()) + 2
        command.until(lambda: len(steps()) >= reached)

    def server_agent(command):
        (agent,) = (p for p in command.processes("megatron_alive.process.agent") if "server-0" in p.cmdline()[-2])
        return agent

    def start():
        return Command(tmp_path, "train", *settings, environment={"OMP_NUM_THREADS": "1"})

    with start() as command:
        goes_on(command)
        command.process.send_signal(signal.SIGSTOP)
        time.sleep(22)  # past both time limits
        command.process.send_signal(signal.SIGCONT)
        goes_on(command)
        for fault in (signal.SIGKILL, signal.SIGSTOP):
            (engine,) = command.processes("VLLM::EngineCore")
            engine.send_signal(fault)
            goes_on(command)
        server_agent(command).suspend()
        goes_on(command)
        next(p for p in command.processes("-u", "megatron_alive.actor") if p.environ()["RANK"] == "1").suspend()
        assert "error: Rank 1 gave no sign of life for 20 s (actor.timeout_seconds)" in command.finish(1)

    for victim, status in ((server_agent, 1), (lambda command: command.process, -signal.SIGKILL)):
        saved = RunFolder(run).saved_step()
        assert saved >= len(steps()) - 1
        with start() as command:
            goes_on(command)
            victim(command).kill()
            output = command.finish(status)
        assert f"Resuming after step {saved}" in output
        assert status < 0 or "error: The agent that ran the server-0 was killed by signal 9" in output
    assert steps() == list(range(1, len(steps()) + 1))


@pytest.mark.extended
def test_a_colocated_moe_keeps_its_gap_through_evaluations_lost_servers_and_a_resume(alive, replay, tiny, tmp_path):
    """Whatever is used out of its turn is NaN."""
    sizes, run, model = layout(tensor=2, expert=2), tmp_path / "live", tiny("qwen3_moe", babbles=True)
    settings = [
        *babble(tmp_path, model), *sizes, "rollout.colocate=true", "run.dir=live", "run.record_samples=true",
        "eval.heldout_documents=2", "eval.mask_words=1", "eval.every=1", "rollout.timeout_seconds=20",
    ]  # fmt: skip

    def steps():
        return len(read_lines(run / "metrics.jsonl"))

    with Command(tmp_path, "train", *settings, "run.steps=99") as command:
        command.until(lambda: steps() >= 2)
        (engine,) = command.processes("VLLM::EngineCore")
        engine.suspend()  # It keeps its memory, so it has to be ended before the trainer's turn.
        reached = steps() + 2
        command.until(lambda: steps() >= reached)
        assert not engine.is_running()
        command.process.terminate()
        assert command.finish(128 + signal.SIGTERM).count("Restarting it") == 1
    last = steps() + 2
    assert f"after step {last - 2}" in run_command(tmp_path, "train", *settings, f"run.steps={last}")

    metrics = assert_healthy(run, last)
    assert all(line["logprob_gap"] < 1e-4 and line["seconds/switch"] > 0 for line in metrics)
    assert [line["step"] for line in read_lines(run / "evaluations.jsonl")] == list(range(last + 1))
    replay(*settings, f"run.steps={last}", "run.replay=live", "run.dir=replayed", "run.record_samples=false")
    assert_same_bits(run / "hf", tmp_path / "replayed" / "hf")


@pytest.mark.usefixtures("forked_servers")
@pytest.mark.parametrize("constructor", ["frozen", pytest.param("decoupled", marks=pytest.mark.extended)])
def test_a_second_model_takes_its_turns_too(alive, tiny, tmp_path, monkeypatch, constructor):
    fork_the_drivers_ranks(monkeypatch)
    settings = [*babble(tmp_path, tiny("qwen3", babbles=True)), f"{constructor}-constructor", "rollout.colocate=true"]
    settings += [f"constructor.path={tiny('qwen2', babbles=True)}", f"run.dir={tmp_path / 'run'}", "run.steps=3"]
    settings += ["checkpoint.every=2", "eval.every=2", "eval.heldout_documents=2", "eval.mask_words=1"]
    settings += ["run.record_samples=true"]
    # The save is made in the servers' turn, and the best weights are exported once that is over.
    events = Events(monkeypatch, {"play 1 began": ["evaluation 0 ended"], "save 2 began": ["play 3 ended"]})
    status, _, errors = alive("train", *settings)
    assert status == 0 and "Lost the server" not in errors, errors
    assert events.are_in_order("play 1 ended", "best 0 began", "update 1 began", "save 2 ended", "update 3 began")
    metrics = read_lines(tmp_path / "run/metrics.jsonl")
    gaps = [value for line in metrics for key, value in line.items() if key.endswith("logprob_gap")]
    assert len(gaps) == (6 if constructor == "decoupled" else 3) and all(gap < 1e-4 for gap in gaps)
    assert all(line["rate/invalid"] < 0.5 and line["entropy"] > 0 for line in metrics)

    branch = "run.dir=branch", "run.branch_from=run/checkpoints/step_000002", "run.replay=run", "rollout.colocate=false"
    assert alive("train", *settings, *branch, "eval.heldout_documents=0", "run.record_samples=false")[0] == 0
    assert_same_bits(tmp_path / "run/hf", tmp_path / "branch/hf")
