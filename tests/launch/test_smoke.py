"""The parts of a smoke test. `test_slurm.py` runs it whole."""

import json
import shutil
from datetime import timedelta
from itertools import product
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from megatron_alive import load_config
from megatron_alive.actor.patches.cpu import Overlay
from megatron_alive.base.errors import RunError
from megatron_alive.config.variants import resolve
from megatron_alive.driver.actor import Actor
from megatron_alive.launch.cluster import Cluster
from megatron_alive.launch.resources import Resources
from megatron_alive.launch.smoke import collective, run
from megatron_alive.launch.smoke.projection import project
from megatron_alive.launch.smoke.steps import judge_steps, rehearsals
from megatron_alive.launch.smoke.tiny_update import TOLERANCE, TinyUpdate
from megatron_alive.launch.smoke.verdict import Check, Verdict, plain_settings
from megatron_alive.launch.submission import Submission
from megatron_alive.process.placement import local_placement
from megatron_alive.records.folder import RunFolder
from tests.support.command import babble, run_command
from tests.support.models import FAMILIES
from tests.support.ranks import actor_config, export, layout, ranks

TEACHER = "teacher.model=m", "teacher.url=http://127.0.0.1:1"
HEALTHY = {
    "seconds/step": 30.0, "skipped_updates": 0, "peak_gb": 50.0, "logprob_gap": 0.01, "rate/invalid": 0.1,
    "rate/usable": 0.5, "review_margin": 0.4, "length/solver": 700.0, "rate/cut_off/solver": 0.1,
}  # fmt: skip


def steps(*changes):
    return [HEALTHY | {"step": number} | own for number, own in enumerate(changes, start=1)]


def hours(settings, metrics, save_seconds=0):
    config = load_config("model.path=m", "checkpoint.every=0", *settings)
    return project(config, resolve(rehearsals(config)[1]).phases, metrics, save_seconds)


def test_the_warm_up_and_self_play_are_weighed_apart():
    measured = steps({"seconds/step": 90}, {"seconds/step": 30}, {"seconds/step": 200})  # The last also compiles.
    projection = hours([*TEACHER, "checkpoint.every=64"], measured, save_seconds=45)
    assert (projection.warmup, projection.selfplay) == pytest.approx((256 * 90 / 3600, 1792 * 30 / 3600))
    assert projection.saves == pytest.approx(32 * 45 / 3600)
    assert "21.7 hours, 695 GPU-hours on 32 GPU(s): 6.4 for 256 steps of warm-up" in projection.describe(32)


def test_each_models_turn_counts_as_often_as_it_comes():
    measured = steps({"seconds/step": 99}, {"seconds/step": 60}, {"seconds/step": 12})
    projection = hours(["r-zero", "objective.turns=[1, 4]", "run.steps=100"], measured)
    assert projection.hours == pytest.approx((20 * (99 + 12) / 2 + 80 * 60) / 3600)


def test_a_run_that_lags_takes_the_longer_of_its_sides_and_one_with_a_budget_stops_there():
    step = {"seconds/step": 21, "seconds/selfplay": 70, "seconds/update": 20, "seconds/publish": 2}
    measured = steps(*[step | {"tokens/generated": 1000}] * 3)
    assert hours(["rollout.max_staleness=1", "run.tokens=50000"], measured).hours == pytest.approx(1)


@pytest.mark.parametrize(("lag", "added"), [(0, 45 - 25), (1, 45 - (25 - 5))])
def test_a_save_counts_for_what_outlasts_the_trainers_wait(lag, added):
    measured = steps(*[{"seconds/selfplay": 25, "seconds/update": 5, "seconds/publish": 0}] * 3)
    projection = hours(["checkpoint.every=64", f"rollout.max_staleness={lag}"], measured, save_seconds=45)
    assert projection.saves == pytest.approx((31 * added + 45) / 3600)


def test_evaluations_count_at_their_real_size():
    measured = steps(*[{"tokens/generated": 70_000, "seconds/selfplay": 10}] * 3)
    projection = hours(["eval.heldout_documents=90", "eval.every=50", "run.steps=450"], measured)
    assert projection.evaluations == pytest.approx(10 * 90 * 4 * 700 / 7000 / 3600)


NO_TASK = {"rate/usable": 0, "rate/invalid": 1}


@pytest.mark.parametrize(
    ("settings", "changes", "expected"),
    [
        ((), [{}, {}], {}),
        ((), [NO_TASK, {}], {"usable tasks": "warning"}),
        ((), [NO_TASK, NO_TASK], {"usable tasks": "FAILED"}),
        (TEACHER, [{}, NO_TASK], {"usable tasks": "FAILED"}),
        (("sft",), [{"rate/usable": 0, "trained/sft": 8, "tokens/generated": 0}], {"reviewer's margin": "not run"}),
        ((), [{}, {"logprob_gap": 0.3}], {"gap": "FAILED"}),
        ((), [{}, {"constructor/logprob_gap": 0.3}], {"gap": "FAILED"}),
        ((), [{}, {"logprob_gap": 0.15}], {"gap": "warning"}),
        (("model.dtype=float32",), [{}], {"gap": "FAILED"}),
        (("model.dtype=float32", "rollout.max_staleness=1"), [{}], {"gap": "warning"}),
        (("model.dtype=float32", "rollout.quantization=fp8"), [{}], {"gap": "warning"}),
        (("rollout.quantization=fp8",), [{"logprob_gap": 0.3}], {"gap": "FAILED"}),
        ((), [{"skipped_updates": 1}], {"steps": "FAILED"}),
        ((), [{"peak_gb": 79}], {"peak memory": "warning"}),
        ((), [{"rate/cut_off/solver": 0.9}], {"lengths": "warning"}),
        ((), [{"review_margin": -0.1}], {"reviewer's margin": "warning"}),
    ],
)
def test_what_the_steps_say(settings, changes, expected):
    checks = dict(judge_steps(load_config("model.path=m", *settings), steps(*changes), 80 * 10**9, ran_short=False))
    assert {point: check.outcome for point, check in checks.items() if check.outcome != "ok"} == expected
    assert all(checks[point].remedy for point, outcome in expected.items() if outcome != "not run")


def test_the_report_has_no_text_of_the_users(tmp_path):
    settings = [
        "model.path=/hunter2", "teacher.options={hunter2: 1}", "rollout.arguments=[--x=hunter2]", "data.path=hunter2",
        "prompts.system=hunter2", "eval.custom={hunter2: {samples: 2}}", "eval.data={hunter2: a}",
        "eval.benchmarks=[hunter2]", f"run.dir={tmp_path}",
    ]  # fmt: skip
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/trainer-0.log").write_text(
        '[rank0]:   File "/home/hunter2/site-packages/megatron_alive/actor/trainer.py", line 7, in step\n'
        "[rank0]: torch.OutOfMemoryError: hunter2\n"
    )
    verdict = Verdict(RunFolder(tmp_path), {"settings": plain_settings(load_config(*settings))})
    verdict.checks["steps"] = Check("FAILED")
    text = verdict.write().read_text()
    assert "hunter2" not in text
    assert json.loads(text)["tracebacks"] == {"logs/trainer-0.log": ["actor/trainer.py:7", "OutOfMemoryError"]}
    assert json.loads(text)["settings"]["model.dtype"] == "bfloat16"


def tiny_update(config, model, folder, simulated_gpu):
    update = TinyUpdate(config, model, folder / "before")
    with ranks(update.config, simulated_gpu) as own:
        Actor(own.ranks, update.config.objective, update.config.optimizer, steps=1).train(update.samples, step=1)
        return update, export(own, folder / "after")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_tiny_update_passes_with_the_gpus_layers_and_fails_if_one_kind_of_weight_moves_wrongly(
    tiny, tmp_path, dtype
):
    model = tiny("qwen3_moe")
    settings = f"model.dtype={dtype}", "optimizer.offload=true", "lora.rank=2", *layout(tensor=2, expert=2, pipeline=2)
    update, after = tiny_update(actor_config(model, *settings), model, tmp_path, simulated_gpu=True)
    assert max(update.errors(after).values()) < TOLERANCE[dtype] / 2

    start, (file,) = load_file(update.folder / "model.safetensors"), after.glob("*.safetensors")
    halved = {name: (own + start[name]) / 2 if "q_norm" in name else own for name, own in load_file(file).items()}
    save_file(halved, file, {"format": "pt"})
    assert [kind for kind, error in update.errors(after).items() if error > TOLERANCE[dtype]] == [
        "self_attn.q_norm.weight"
    ]


@pytest.mark.extended
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", [*FAMILIES, "Qwen3-30B-A3B"])
def test_the_tiny_update_passes_for_every_family_and_at_real_widths(tiny, tmp_path, request, name, dtype):
    model = tiny(name) if name in FAMILIES else tmp_path
    if name not in FAMILIES:
        shutil.copy(request.getfixturevalue("shared_data") / f"model_configs/{name}.json", model / "config.json")
    update, after = tiny_update(actor_config(model, f"model.dtype={dtype}"), model, tmp_path, simulated_gpu=False)
    assert max(update.errors(after).values()) < TOLERANCE[dtype]


@pytest.mark.parametrize("flips_a_bit", [False, True])
def test_the_collective_on_a_gpu(tmp_path, monkeypatch, flips_a_bit):
    chosen = []
    card = SimpleNamespace(name="H100", total_memory=80 * 10**9)
    cuda = Overlay(torch.cuda, set_device=chosen.append, get_device_properties=lambda _: card)

    def full(size, value, device):
        chosen.append(device)
        return torch.full(size, value + flips_a_bit)

    def init_process_group(backend, **options):
        chosen.append(backend)
        dist.init_process_group("gloo", **options)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setitem(collective.MEGABYTES, "cuda", 1)
    monkeypatch.setattr(collective, "torch", Overlay(torch, cuda=cuda, full=full))
    monkeypatch.setattr(collective, "dist", Overlay(dist, init_process_group=init_process_group))
    found = collective.measure(tmp_path, rank=0, world=1, gpu=3)
    dist.destroy_process_group()
    assert chosen == [torch.device("cuda", 3), "nccl", torch.device("cuda", 3)]
    assert (found["device"], found["gpu_bytes"], bool(found["wrong_sums"])) == ("H100", 80 * 10**9, flips_a_bit)


@pytest.mark.extended
def test_a_local_smoke_test_with_a_teacher_that_is_down_fails_with_its_error(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (tmp_path / "cluster.yaml").write_text(f"executor: local\njob_dir: {tmp_path / 'nemo'}")
    settings = *babble(tmp_path, tiny("qwen3", babbles=True)), *TEACHER, "teacher.patience_seconds=0"
    output = run_command(tmp_path, "launch", *settings, "--cluster", "cluster.yaml", "--smoke", status=1)
    assert "ok       tiny update" in output and "FAILED   steps              it stopped with a ServerError" in output


def on_gpu_nodes(tmp_path):
    config = load_config("qwen3-30b-a3b-base-separate", f"run.dir={tmp_path}", "rollout.python=vllm-python")
    placement = Submission("smoke test", config, Cluster()).placement
    return run.SmokeTest(config, placement, [Resources(64, 10**12)] * placement.nodes, None)


@pytest.mark.parametrize(
    ("servers", "outcome", "remedy"),
    [
        ({"vllm": "1", "nccl": "2.29.0", "vllm's nccl": "2.30.7"}, "ok", ""),
        ({"vllm": "1", "nccl": "2.30.7", "vllm's nccl": "2.29.0"}, "FAILED", "VLLM_NCCL_SO_PATH"),
        ({"nccl": "2.30.7"}, "FAILED", "rollout.python"),
    ],
)
def test_servers_on_gpus_need_vllm_and_the_trainers_nccl(tmp_path, monkeypatch, servers, outcome, remedy):
    monkeypatch.setattr(
        run, "versions_in", lambda python: dict(servers) if python == "vllm-python" else {"nccl": "2.30.7"}
    )
    check = on_gpu_nodes(tmp_path)._versions()
    assert check.outcome == outcome and remedy in check.remedy


@pytest.mark.parametrize(
    ("bandwidth", "wrong_sums", "outcome"), [(90e9, 0, "ok"), (1e9, 0, "warning"), (90e9, 3, "FAILED")]
)
def test_what_the_collective_on_gpus_says(tmp_path, monkeypatch, bandwidth, wrong_sums, outcome):
    result = {
        "devices": 16,
        "device": "H100",
        "gpu_bytes": 80 * 10**9,
        "wrong_sums": wrong_sums,
        "bandwidth": bandwidth,
    }
    monkeypatch.setattr(run.SmokeTest, "_time_all_reduce", lambda _: result)
    assert on_gpu_nodes(tmp_path)._collective().outcome == outcome


def test_each_gpu_of_each_node_has_a_rank_of_its_own_in_the_collective(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(collective, "measure", lambda _folder, *place: seen.append(place) or {"rank": place[0]})
    monkeypatch.setattr(collective, "TIMEOUT", timedelta(0))
    for node, gpu in product(range(2), range(2)):
        monkeypatch.setenv("NODE_RANK", str(node))
        collective.take_part(gpu, tmp_path / "result", nodes=2, gpus=2)
    assert seen == [(0, 4, 0), (1, 4, 1), (2, 4, 0), (3, 4, 1)]
    assert json.loads((tmp_path / "result").read_text()) == {"rank": 0}


def test_a_local_smoke_test_takes_only_the_gpus_that_the_run_would(tmp_path, monkeypatch):
    config, gpus, started = load_config("quickstart", f"run.dir={tmp_path}"), list("76543210"), []
    monkeypatch.setattr(run, "visible_gpus", lambda: gpus)
    monkeypatch.setattr(run, "COLLECTIVE_SECONDS", -1)
    monkeypatch.setattr(run.Agents, "start", lambda _, spec, processes: started.append((spec, *processes)))
    test = run.SmokeTest(config, local_placement(resolve(config).models, config.rollout, gpus), [], None)
    with pytest.raises(RunError, match="did not finish an all-reduce"):
        test._time_all_reduce()
    ((spec, process),) = started
    assert (spec.command[-2:], process.environment["CUDA_VISIBLE_DEVICES"]) == (["1", "2"], "7,6")
