"""`alive plan --gpus N`. Each layout is checked by the code that plans, places and launches any other settings."""

import json

import pytest

from megatron_alive import load_config
from megatron_alive.config.variants import resolve
from megatron_alive.process.placement import cluster_placement, local_placement
from tests.support.configs import MODELS, MOE
from tests.support.models import SIGMOID

MOE_RECIPE = "qwen3-30b-a3b-base"
DENSE = MODELS["Qwen/Qwen3-8B-Base"][0]
SMALL = MODELS["Qwen/Qwen3-0.6B"][0]


def values(layout):
    return dict(setting.split("=") for setting in layout["settings"])


@pytest.mark.parametrize(
    ("settings", "model", "gpu", "gpus"),
    [
        ([MOE_RECIPE], MOE, "h100", 32),
        ([MOE_RECIPE], MOE, "h100", 8),
        (["qwen3-8b", "rollout.max_staleness=1"], DENSE, "48", 12),
        (["1x24gb", "rollout.transport=nccl", "rollout.colocate=false"], SMALL, "RTX 4090", 1),
        (["1x80gb"], SMALL, "l4", 3),
        (["1x80gb", "decoupled-constructor"], SMALL, "h100", 1),
        (["qwen3-8b", "frozen-constructor"], DENSE, "h100", 6),
        (["qwen3-8b", "decoupled-constructor"], DENSE, "h100", 24),
    ],
)
def test_every_layout_fits_and_can_be_placed_when_pasted(plan, settings, model, gpu, gpus):
    layouts = plan(*settings, "--gpu", gpu, "--gpus", str(gpus), "--json", model=model)["layouts"]
    seconds = [layout["step_seconds"]["total"] for layout in layouts]
    assert layouts and seconds == sorted(seconds)
    for layout in layouts:
        pasted = plan(*settings, *layout["settings"], "--json", model=model)
        assert pasted["fits"] and pasted["step_seconds"] == pytest.approx(layout["step_seconds"])
        assert layout["gpus"] <= gpus
        config = load_config(*settings, *layout["settings"])
        models = resolve(config).models
        placed = local_placement(models, config.rollout, [str(number) for number in range(gpus)])  # or it raises
        assert placed.sharing.colocated == layout["colocated"] == layout["shared_gpus"]
        last = max((own.node, own.slots.stop) for own in cluster_placement(models, config.rollout, 8, True).processes)
        assert last <= divmod(gpus, 8)


@pytest.mark.parametrize(("recipe", "gpus"), [("qwen3-4b", 16), ("8x80gb", 8), ("1x24gb", 1)])
def test_the_best_layout_is_no_slower_than_the_recipes_own_and_the_other_keys_stay(alive, recipe, gpus):
    given = json.loads(alive("plan", recipe, "--json")[1])
    searched = json.loads(alive("plan", recipe, "--gpus", str(gpus), "--json")[1])
    assert searched.pop("layouts")[0]["step_seconds"]["total"] <= given["step_seconds"]["total"]
    assert searched == given | {"would_fit": []}


def test_the_text_has_each_layouts_settings_on_one_line(plan):
    arguments = "qwen3-8b", "--gpus", "8"
    text = plan(*arguments, model=DENSE)
    lines = [line.split()[1:] for line in text.splitlines() if line.startswith("  settings")]
    assert lines == [layout["settings"] for layout in plan(*arguments, "--json", model=DENSE)["layouts"]]
    assert "An estimate, not measured" in text


def test_the_optimizer_is_offloaded_only_within_the_hosts_memory(plan):
    arguments = MOE_RECIPE, "--gpu", "64GB", "--gpus", "8", "--json"
    best = plan(*arguments, "--host-memory", "1TB")["layouts"][0]
    assert values(best)["optimizer.offload"] == "true"
    assert 16 * 30.5e9 < best["node_host_bytes"] < 1e12
    too_small = plan(MOE_RECIPE, *best["settings"], "--host-memory", "256", "--json")
    assert too_small["fits"] is False and "host memory, but has 256 GB" in too_small["shortfalls"][0]


def test_on_a_host_of_unknown_size_the_optimizer_stays_on_the_gpus_if_it_can(plan):
    layouts = plan("qwen3-8b", "--gpus", "8", "--json", model=DENSE)["layouts"]
    assert {values(layout)["optimizer.offload"] for layout in layouts} == {"false"}


@pytest.mark.slow
def test_when_nothing_fits_each_named_change_of_hardware_does(plan):
    arguments = MOE_RECIPE, "--gpu", "h100", "--gpus", "8", "--host-memory", "256GB"
    result = plan(*arguments, "--json")
    assert result["layouts"] == []
    changes = [change.rpartition(": ")[2].split() for change in result["would_fit"]]
    assert [flag for flag, _ in changes] == ["--host-memory", "--gpus", "--gpu"]
    for change in changes:
        assert plan(*arguments, *change, "--json")["layouts"]
    assert not plan(*arguments, "--host-memory", str(int(changes[0][1]) - 1), "--json")["layouts"]


def test_when_no_one_change_is_enough_the_text_says_so(plan):
    text = plan("1x80gb", "--gpus", "1", "--host-memory", "1", "--gpu", "1", model=SMALL)
    assert text.startswith("No layout of") and "No single change of hardware is enough" in text


def test_one_gpu_cannot_lag_and_two_are_advised(plan):
    result = plan("1x80gb", "rollout.max_staleness=1", "--gpus", "1", "--json", model=SMALL)
    assert not result["layouts"] and result["would_fit"][0].endswith("--gpus 2")


def test_servers_and_tensor_groups_stay_within_a_smaller_node(plan):
    for layout in plan("qwen3-8b", "--gpus", "12", "--gpus-per-node", "2", "--json", model=DENSE)["layouts"]:
        config = load_config("qwen3-8b", *layout["settings"])
        assert cluster_placement(resolve(config).models, config.rollout, 2, on_gpu=True).nodes <= 6
        assert config.parallel.tensor <= config.plan.gpus_per_node == 2


@pytest.mark.parametrize("setting", ["sft", "run.replay=earlier", "rollout.urls=[http://127.0.0.1:8000]"])
def test_a_run_that_starts_no_server_gives_every_gpu_to_the_trainer(plan, setting):
    best = plan("qwen3-8b", setting, "eval.heldout_documents=0", "--gpus", "8", "--json", model=DENSE)["layouts"][0]
    assert (best["trainer_gpus"], best["server_gpus"]) == (8, 0)
    assert {setting for setting in best["settings"] if setting.startswith("rollout.")} <= {"rollout.colocate=false"}


def test_a_recipes_layout_need_not_suit_the_model(plan):
    text = plan(MOE_RECIPE, "--gpus", "8", model=DENSE)
    assert "parallel.expert=1" in text and "the model is dense" in text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["gpu", "--gpus", "0"], "--gpus is 0"),
        (["gpu", "--gpus", "-8"], "--gpus is -8"),
        (["gpu", "--gpus", "1000000"], "from 1 to 4096"),
        (["--gpus", "8"], "Add --gpu"),
        (["--gpus", "8", "--gpu", "h1000"], "plan.gpu is 'h1000'"),
        (["gpu", "--gpus", "8", "--host-memory", "plenty"], "plan.host_memory_gb is 'plenty'"),
        (["gpu", "--gpus", "8", "--host-memory", "0"], "greater than 0"),
        (["gpu", "--gpus", "8", "--gpus-per-node", "0"], "plan.gpus_per_node is '0'"),
        (["gpu", "--gpus", "8", "prompts.solver.max_tokens=40000"], "the model's context is 32768"),
    ],
)
def test_bad_input_is_refused_with_its_cause(plan, arguments, cause):
    assert cause in plan(*arguments, status=2)


@pytest.mark.slow
def test_a_found_layout_fits_by_the_trace_too(plan):
    model = SMALL | {"num_hidden_layers": 4, "vocab_size": 8192}
    best = plan("1x24gb", "--gpu", "8GB", "--gpus", "1", "--json", model=model)["layouts"][0]
    traced = plan("1x24gb", *best["settings"], "--trace", "--json", model=model)
    assert traced["fits"]
    assert traced["phases"]["update"] > 0.75 * 8e9  # It is tight.


def test_ranked_by_gpu_hours_the_first_is_cheaper_and_slower_than_the_fastest(plan):
    fastest = plan("1x80gb", "--gpus", "8", "--json", model=SMALL)["layouts"][0]
    cheapest = plan("1x80gb", "--gpus", "8", "--rank-by", "gpu_hours", "--json", model=SMALL)["layouts"]
    costs = [layout["expected_gpu_hours"] for layout in cheapest]
    assert costs == sorted(costs) and costs[0] < fastest["expected_gpu_hours"]
    assert cheapest[0]["expected_hours"] > fastest["expected_hours"]
    for layout in (fastest, *cheapest):
        assert layout["gpu_hours_range"] == pytest.approx([layout["gpus"] * end for end in layout["hours_range"]])


def test_a_run_that_only_waits_for_its_teacher_takes_few_gpus(plan):
    teacher = "teacher.url=http://127.0.0.1:1/v1", "teacher.model=t", "teacher.max_requests=1"
    assert plan("1x80gb", "external", *teacher, "--gpus", "8", "--json", model=SMALL)["layouts"][0]["gpus"] <= 2


def test_no_stage_of_a_layout_is_without_adapters(plan):
    model = MOE | SIGMOID | {"model_type": "glm4_moe", "num_hidden_layers": 2}
    lora = "lora.rank=8", "lora.targets=[experts]"
    text = plan("gpu", *lora, "parallel.pipeline=2", "--gpus", "2", model=model)
    assert "No layout fits with parallel.pipeline=2" in text and "parallel.pipeline=1" in text


def test_a_second_model_in_turns_gets_as_many_servers_as_the_policy(plan):
    words = "1x80gb", "frozen-constructor", "rollout.colocate=true", "--gpus", "4", "--json"
    best = values(plan(*words, model=SMALL)["layouts"][0])
    assert best["constructor.servers"] == best["rollout.servers"] != "1"
    assert values(plan(*words, "constructor.servers=1", model=SMALL)["layouts"][0])["constructor.servers"] == "1"
