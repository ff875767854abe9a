"""What `actor.recompute=auto` chooses."""

import pytest

from megatron_alive import load_config
from megatron_alive.actor.messages import Recomputation
from megatron_alive.plan.memory import rank_memory
from megatron_alive.plan.recomputation import FILLED, choose_recomputation, planned_recomputation
from megatron_alive.plan.shipped_models import SHIPPED_MODELS
from megatron_alive.plan.workload import step_workload
from megatron_alive.process.sharing import decide_sharing

MODEL = SHIPPED_MODELS["Qwen/Qwen3-30B-A3B-Base"]


def chosen(gigabytes, *settings, stage=0):
    config = load_config("qwen3-30b-a3b-base", *settings)
    return choose_recomputation(config, MODEL, stage, decide_sharing(config, on_gpu=True), gigabytes * 10**9)


def test_more_memory_keeps_the_logits_first_and_then_more_layers():
    choices = [chosen(gigabytes) for gigabytes in range(40, 400, 2)]
    assert choices[0] == Recomputation(48, logits=True)
    assert choices[-1] == Recomputation(0, logits=False)
    layers = [choice.layers for choice in choices if not choice.logits]
    assert layers == sorted(layers, reverse=True) and len(set(layers)) > 40


@pytest.mark.parametrize("gigabytes", [96, 141, 180])
def test_the_choice_fits_and_one_more_kept_layer_would_not(gigabytes):
    config, choice = load_config("qwen3-30b-a3b-base"), chosen(gigabytes)
    longest = step_workload(config).longest_sequence
    fitting, too_much = (
        rank_memory(config, MODEL, 0, longest, Recomputation(layers, choice.logits)).gpu
        for layers in (choice.layers, choice.layers - 1)
    )
    assert fitting <= FILLED * gigabytes * 10**9 < too_much


def test_a_server_on_the_same_gpu_and_rows_in_flight_leave_less_room():
    assert chosen(180, "rollout.shared_gpus=true").layers > chosen(180).layers
    stages = "parallel.pipeline=2", "parallel.data=8"
    assert chosen(80, *stages, stage=0).layers > chosen(80, *stages, stage=1).layers


@pytest.mark.parametrize(("setting", "layers"), [("true", 48), ("false", 0)])
def test_true_and_false_ignore_the_memory(setting, layers):
    config = load_config("qwen3-30b-a3b-base", f"actor.recompute={setting}", "plan.gpu=b200")
    assert planned_recomputation(config, MODEL, 0) == Recomputation(layers, logits=True)
