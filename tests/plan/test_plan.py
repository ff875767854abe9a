import json
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from megatron_alive import load_config
from megatron_alive.config.recipes import shipped_recipes
from megatron_alive.plan.estimate import make_plan
from megatron_alive.plan.memory import fullest_stages
from megatron_alive.plan.run import trainer_setup
from megatron_alive.plan.shipped_models import SHIPPED_MODELS
from tests.plan.conftest import planned_rank
from tests.support.configs import CPU_RECIPES, EXPERIMENTS, MODELS, RECIPES
from tests.support.ranks import actor_config, layout, ranks


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_every_experiment_combines_with_every_models_recipe(experiment):
    plans = {recipe: make_plan(load_config(recipe, experiment)) for recipe in RECIPES}
    assert plans["qwen3-8b"].price.gpus == 32  # A second model takes its turns on the same.
    gpus = {"frozen-constructor": 36, "decoupled-constructor": 52, "r-zero": 52}.get(experiment, 32)
    separate = plans["qwen3-30b-a3b-base-separate"]
    assert separate.trainer_gpus + separate.server_gpus == gpus


@pytest.mark.parametrize("recipe", [*RECIPES, "gpu"])
def test_every_shipped_recipe_fits_its_gpu(plan, recipe):
    config = load_config("model.path=Qwen/Qwen3-0.6B" if recipe == "gpu" else "run.seed=0", recipe)
    model, billions = MODELS[config.model.path]
    result = plan(recipe, "--json", model=model)
    assert round(result["parameters"] / 1e9, 1) == billions
    assert result["fits"] is (None if recipe in CPU_RECIPES else True)
    if "30b" in recipe:
        together = max if config.rollout.colocate else sum
        assert together([result["trainer_gpus"], result["server_gpus"]]) == (8 if "1node" in recipe else 32)
        assert (config.objective.algorithm, config.objective.clips) == ("gspo", (3e-4, 4e-4))
        assert config.actor.kernels == "transformer_engine"


@pytest.mark.parametrize(
    "name",
    ["Qwen3-30B-A3B", "Qwen3-30B-A3B-FP8", "Qwen3-8B-Base", "Qwen3-4B", "Qwen2.5-7B", "Qwen3.5-35B-A3B", "gpt-oss-20b"],
)
def test_parameter_counts_are_transformers(plan, shared_data, name):
    config = json.loads((shared_data / "model_configs" / f"{name}.json").read_text())
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config).get_text_config())
    assert plan("--json", model=config)["parameters"] == model.num_parameters()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", [*layout(tensor=2, pipeline=2, expert=2), "model.dtype=bfloat16"]),
        ("qwen3_moe", [*layout(data=4, expert=2), "model.dtype=bfloat16", "actor.freeze_router=true"]),
        ("qwen3_moe", layout(tensor=2)),
        ("qwen3_moe", layout(data=3)),
        ("qwen2_moe", layout(tensor=2)),
        ("glm4_moe_lite", layout(tensor=2, pipeline=3, expert=2)),
        ("llama", [*layout(pipeline=2, data=2), "model.dtype=bfloat16"]),
        ("qwen2_moe", [*layout(tensor=2, expert=2), "model.dtype=bfloat16", "lora.rank=4"]),
        ("qwen3_5_moe", [*layout(tensor=2, pipeline=2, expert=2), "model.dtype=bfloat16"]),
        ("gpt_oss", [*layout(tensor=2, expert=2), "model.dtype=bfloat16", "actor.freeze_router=true"]),
        pytest.param("qwen3_5", [*layout(tensor=2), "model.dtype=bfloat16", "lora.rank=4"], marks=pytest.mark.extended),
        pytest.param("qwen3_next", layout(tensor=2), marks=pytest.mark.extended),
    ],
)
def test_planned_bytes_are_what_the_fullest_rank_of_each_stage_allocates(tiny, family, settings):
    folder = tiny(family, head_dim=64, num_hidden_layers=3)
    config = actor_config(folder, *settings)
    with ranks(config) as actor:
        allocated = [rank.allocated_bytes for rank in actor.ranks.info]
    width = config.parallel.tensor * config.parallel.data
    for stage in range(config.parallel.pipeline):
        planned = vars(planned_rank(config, folder, stage))
        fullest = {kind: max(rank[kind] for rank in allocated[stage * width :][:width]) for kind in allocated[0]}
        assert {kind: planned[kind] for kind in ("weights", "gradients", "optimizer")} == fullest


@pytest.mark.parametrize("recipe", ["qwen3.5-35b-a3b-base", "gpt-oss-20b"])
def test_a_recipe_for_one_node_trains_every_weight_within_the_host_memory_that_it_states(alive, recipe):
    (gigabytes,) = re.findall(r"an estimated (\d+) GB", shipped_recipes()[recipe].read_text())
    result = json.loads(alive("plan", recipe, "--json")[1])
    assert result["fits"] and (result["trainer_gpus"], result["server_gpus"], result["gpu_bytes"]) == (8, 8, 80e9)
    assert result["node_host_bytes"] / 1e9 == pytest.approx(int(gigabytes), rel=0.01)
    assert result["disk"]["one_checkpoint"] == 14 * result["parameters"]
    assert result["disk"]["export"] == 2 * result["parameters"]  # also from MXFP4


def test_weights_that_do_not_train_count_once(alive, tiny):
    def planned(*settings):
        return json.loads(alive("plan", *settings, "--json")[1])

    folder = tiny("qwen3_5_moe", max_position_embeddings=32768)
    vision = [tensor for name, tensor in load_file(folder / "model.safetensors").items() if ".visual." in name]
    assert planned(f"model.path={folder}")["disk"]["untrained"] == sum(tensor.nbytes for tensor in vision) > 0
    frozen = planned("gpt-oss-20b", "frozen-constructor")
    assert frozen["disk"]["untrained"] == 2 * frozen["parameters"]


def test_the_fullest_stage_may_be_any_middle_one_if_layers_differ():
    mixed = "delta_net", "full"
    pattern = *mixed * 2, "delta_net", "delta_net", "full", "full", *mixed * 4
    hybrid = SHIPPED_MODELS["Qwen/Qwen3.5-35B-A3B-Base"]
    architecture = replace(hybrid, layers=16, features=replace(hybrid.features, layer_kinds=pattern))
    trainer = trainer_setup(load_config("qwen3.5-35b-a3b-base", *layout(pipeline=8)), architecture)
    assert fullest_stages(trainer) == [0, 1, 2, 3, 7]


def test_a_run_that_does_not_fit_says_so_with_what_would_help(plan):
    text = plan("qwen3-30b-a3b-base", "--gpu", "L40S", "rollout.tensor=1")
    assert "does not fit the l40s" in text
    assert "The trainer needs" in text
    assert "Raise rollout.tensor" in text


def test_tokens_disk_and_hours_by_hand(plan):
    rates = "plan.sampled_tokens_per_second=1000", "plan.trained_tokens_per_second=1e18"
    result = plan("--json", "plan.response_share=1", "run.steps=360", *rates)
    assert result["tokens"]["sampled"] == 64 * 1024 + 1024 * (2048 + 1024)
    assert result["hours"] == pytest.approx(result["tokens"]["sampled"] / 10_000)
    assert result["teacher_calls"] == 256 * 1024
    assert result["disk"]["checkpoints"] == 3 * 14 * result["parameters"]


@pytest.mark.parametrize(
    ("settings", "cause", "nearest"),
    [
        (layout(tensor=3), "does not divide the model's 32 attention heads", "tensor=1 parallel.pipeline=3"),
        (layout(expert=8, data=4), "does not divide parallel.tensor × parallel.data", "expert=4 parallel.data=4"),
        (layout(expert=3, data=3), "does not divide the model's 128 experts", "expert=1 parallel.data=3"),
        (layout(pipeline=64), "only 48 layers", "pipeline=32"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_nearest_that_work(plan, settings, cause, nearest):
    text = plan(*settings, status=2)
    assert cause in text
    assert nearest in text
    for suggestion in text.rpartition("process(es): ")[2].strip(".\n").split("; or "):
        plan(*suggestion.split())
