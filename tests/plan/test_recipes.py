"""The GPU recipes, against the best layouts that the search finds."""

import pytest

from megatron_alive import load_config
from megatron_alive.config.keys import flatten
from megatron_alive.plan.estimate import make_plan
from megatron_alive.plan.search import LAYOUT_KEYS, best_layout
from tests.support.configs import GPU_RECIPES

HEADLINE = "qwen3-30b-a3b-base"
SEPARATE = f"{HEADLINE}-separate"  # It is for hosts with little memory.
SMALL_HOST_GB = 64
OF_THE_30B = [recipe for recipe in GPU_RECIPES if recipe.startswith(HEADLINE)]
OTHER_NAMES = {f"{HEADLINE}-colocated": HEADLINE}
AS_RELEASED = f"{HEADLINE}-80gb", "qwen3-30b-a3b-instruct-80gb"  # Documented commands build on their layout.


def differences(recipe, other):
    ours, theirs = (flatten(load_config(name).model_dump(mode="json")) for name in (recipe, other))
    return {key for key in ours if ours[key] != theirs[key]} - {"run.dir"}


@pytest.mark.parametrize("recipe", [recipe for recipe in GPU_RECIPES if recipe not in (*OTHER_NAMES, *AS_RELEASED)])
def test_no_layout_on_its_gpus_is_5_percent_faster(recipe):
    config = load_config(recipe, *[f"plan.host_memory_gb={SMALL_HOST_GB}"] * (recipe == SEPARATE))
    plan = make_plan(config)
    assert plan.fits and config.rollout.quantization == "none"
    assert plan.price.expected_hours < 1.05 * best_layout(config, plan.price.gpus).expected_hours
    if recipe != SEPARATE and not config.rollout.max_staleness:
        assert plan.trainer_gpus == plan.server_gpus == plan.price.gpus


@pytest.mark.parametrize("recipe", AS_RELEASED)
@pytest.mark.parametrize("settings", [["rollout.max_staleness=1"], ["parallel.tensor=2", "parallel.data=4"]])
def test_the_last_releases_commands_still_divide_32_gpus(recipe, settings):
    plan = make_plan(load_config(recipe, *settings))
    assert (plan.trainer_gpus, plan.server_gpus, plan.price.gpus) == (16, 16, 32)


def test_a_models_recipes_differ_only_in_their_layouts_and_lags():
    assert not any(differences(*names) for names in OTHER_NAMES.items())
    for recipe in OF_THE_30B:
        lags = recipe.endswith(("-lagging", "-overlap"))
        assert differences(recipe, HEADLINE) <= {*LAYOUT_KEYS, *["rollout.max_staleness"] * lags}, recipe


def test_the_manual_names_the_cheapest_and_the_fastest():
    prices = {recipe: make_plan(load_config(recipe)).price for recipe in OF_THE_30B if recipe not in OTHER_NAMES}
    cheapest = best_layout(load_config(HEADLINE, "plan.rank_by=gpu_hours"), 32)
    assert prices[f"{HEADLINE}-1node"].expected_gpu_hours < 1.01 * cheapest.expected_gpu_hours
    by_hours = sorted(prices, key=lambda recipe: prices[recipe].expected_hours)
    assert by_hours[:3] == [f"{HEADLINE}-lagging", f"{HEADLINE}-overlap", HEADLINE]


@pytest.mark.parametrize("setting", ["rollout.max_staleness=2", "rollout.urls=[http://127.0.0.1:8000]"])
def test_the_search_takes_a_colocated_recipe_apart_for_a_setting_that_needs_it(setting):
    layout = best_layout(load_config("8x80gb", setting), 8)
    assert make_plan(load_config("8x80gb", setting, *layout.settings)).fits
