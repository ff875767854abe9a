"""What `actor.recompute=auto` chooses."""

import pytest

from megatron_alive import load_config
from megatron_alive.actor.messages import Recomputation
from megatron_alive.plan.memory import rank_memory
from megatron_alive.plan.recomputation import FILLED, choose_recomputation, planned_recomputation
from megatron_alive.plan.run import planned_run
from megatron_alive.plan.shipped_models import SHIPPED_MODELS

MODEL = SHIPPED_MODELS["Qwen/Qwen3-30B-A3B-Base"]


def run_of(*settings):
    return planned_run(
        load_config("qwen3-30b-a3b-base", "rollout.colocate=false", "parallel.data=16", *settings), MODEL
    )


def chosen(gigabytes, run, in_turns=()):
    return choose_recomputation(run.trainer, gigabytes * 10**9, in_turns)


def test_more_memory_keeps_the_logits_first_and_then_more_layers():
    run = run_of()
    choices = [chosen(gigabytes, run)[0] for gigabytes in range(40, 400, 2)]
    assert choices[0] == Recomputation(48, logits=True)
    assert choices[-1] == Recomputation(0, logits=False)
    layers = [choice.layers for choice in choices if not choice.logits]
    assert layers == sorted(layers, reverse=True) and len(set(layers)) > 40


@pytest.mark.parametrize("gigabytes", [96, 141, 180])
def test_the_choice_fits_and_one_more_kept_layer_would_not(gigabytes):
    run = run_of()
    (choice,) = chosen(gigabytes, run)
    fitting, too_much = (
        rank_memory(run.trainer, 0, Recomputation(layers, choice.logits)).gpu
        for layers in (choice.layers, choice.layers - 1)
    )
    assert fitting <= FILLED * gigabytes * 10**9 < too_much


def test_sleeping_servers_and_rows_in_flight_leave_less_room():
    run = run_of()
    assert chosen(180, run) != chosen(176, run) == chosen(179, run, in_turns=run.models)  # They keep about 2.5 GB.
    first, last = chosen(80, run_of("parallel.pipeline=2", "parallel.data=8"))
    assert first.layers > last.layers


@pytest.mark.parametrize(("setting", "layers"), [("true", 48), ("false", 0)])
def test_true_and_false_ignore_the_memory(setting, layers):
    run = run_of(f"actor.recompute={setting}", "plan.gpu=b200")
    assert planned_recomputation(run) == [Recomputation(layers, logits=True)]
