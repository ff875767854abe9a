"""The modelled time of a step, and the hours that follow from it."""

import pytest

from tests.support.configs import MODELS

RECIPE = "qwen3-30b-a3b-base-separate"
UNMEASURED = "eval.heldout_documents=0"
DENSE = MODELS["Qwen/Qwen3-8B-Base"][0]


def test_without_rates_the_hours_are_a_range_that_is_called_an_estimate(plan):
    result = plan(RECIPE, "--json")
    least, most = result["hours_range"]
    assert result["hours"] is None
    assert least < 2048 * result["step_seconds"]["total"] / 3600 < most
    assert "estimate" in result["hours_basis"] and "h100" in result["hours_basis"]
    assert result["gpu_hours_range"] == pytest.approx([32 * least, 32 * most])
    assert f"{least:.2g} to {most:.0f}" in plan(RECIPE)


def test_one_measured_rate_replaces_its_part_and_only_the_other_is_asked_for(plan):
    rate = "plan.sampled_tokens_per_second=1"
    result = plan(RECIPE, "paper", rate, UNMEASURED, "plan.response_share=0.5", "--json")
    assert result["hours_range"] == pytest.approx([2048 * result["tokens"]["sampled"] / 3600] * 2, rel=1e-3)
    text = plan(RECIPE, rate)
    assert "plan.trained_tokens_per_second" in text and "plan.sampled_tokens_per_second" not in text


def test_evaluations_and_the_best_weights_are_counted(plan):
    rates = "plan.sampled_tokens_per_second=1000", "plan.trained_tokens_per_second=1000"
    without, held_out, aime = (
        plan(RECIPE, *rates, own, "--json") for own in (UNMEASURED, "run.seed=0", "eval.benchmarks=[aime24]")
    )
    # Steps 0, 50, … 2,000 and 2,048 are scored, and an answer takes half of its limit.
    assert held_out["hours"] - without["hours"] == pytest.approx(42 * 256 * 4 * 1024 / 1000 / 3600)
    assert aime["hours"] - held_out["hours"] == pytest.approx(42 * 30 * 32 * 2048 / 1000 / 3600)
    assert (without["disk"]["best"], held_out["disk"]["best"]) == (0, 2 * 2 * held_out["parameters"])
    assert plan(RECIPE, "--json")["hours_range"][0] > plan(RECIPE, UNMEASURED, "--json")["hours_range"][0]
    assert "42 of " in plan(RECIPE)


def test_a_budget_of_tokens_ends_the_run_early(plan):
    half = plan(RECIPE, "run.steps=1024", "--json")
    budgeted = plan(RECIPE, f"run.tokens={1024 * half['tokens']['sampled']}", "--json")
    assert budgeted["price"]["expected_hours"] == half["price"]["expected_hours"]


def test_with_measured_rates_a_step_takes_both_sides_or_with_a_lag_the_slower(plan):
    tokens = plan(RECIPE, "--json")["tokens"]
    # A step then generates for 30 s and trains for 6 s, and 100 of those take an hour.
    rates = [f"plan.{side}_tokens_per_second={tokens[side] / own}" for side, own in (("sampled", 30), ("trained", 6))]
    settings = RECIPE, UNMEASURED, *rates, "run.steps=100", "--json"
    assert plan(*settings)["hours"] == pytest.approx(1)
    assert plan(*settings, "rollout.max_staleness=1")["hours"] == pytest.approx(30 / 36)


def test_a_dense_update_reaches_a_share_of_the_data_sheets_rate_that_real_trainers_do(plan):
    """It takes six operations for each weight and token. Published runs on H100s reach 30 to 55% of 989 TFLOP/s."""
    result = plan("qwen3-8b", "--json", model=DENSE)
    at_full_rate = 6 * 8.2e9 * result["tokens"]["trained"] / (result["trainer_gpus"] * 989e12)
    assert 0.3 < at_full_rate / result["step_seconds"]["update"] < 0.55


def test_a_larger_lag_is_faster_until_one_side_is_always_busy(plan):
    steps = [plan(RECIPE, f"rollout.max_staleness={lag}", "--json")["step_seconds"] for lag in (0, 1, 2, 20)]
    totals = [step["total"] for step in steps]
    assert totals == sorted(totals, reverse=True)
    assert totals[1] >= totals[0] / 2 and totals[-1] >= steps[0]["update"] + steps[0]["publish"]
    refilling = plan(RECIPE, "dapo", "rollout.max_staleness=2", "--json")["step_seconds"]
    assert refilling["generation"] == steps[0]["generation"]


def added_seconds(plan, recipe, without, *settings):
    hours = [plan(recipe, *own, "--json")["price"]["expected_hours"] for own in (without, (*without, *settings))]
    return 3600 * (hours[1] - hours[0])


def test_a_save_adds_only_what_outlasts_the_trainers_wait_but_the_last_adds_all(plan):
    result = plan(RECIPE, "--json")
    save, tokens = result["disk"]["one_checkpoint"] / 2e9, result["tokens"]

    def added(generation, *settings):
        rates = {"sampled": tokens["sampled"] / generation, "trained": tokens["trained"] / 30}
        without = [UNMEASURED, "run.steps=100", "checkpoint.every=0", "checkpoint.minutes=0", *settings]
        without += [f"plan.{side}_tokens_per_second={rate}" for side, rate in rates.items()]
        return added_seconds(plan, RECIPE, without, "checkpoint.every=10")

    assert 100 < save < 500
    assert [added(500), added(100)] == pytest.approx([save, 9 * (save - 100) + save])
    # With a lag, the trainer waits for only 70 of the servers' 100 s.
    assert added(100, "rollout.max_staleness=1") == pytest.approx(9 * (save - 70) + save)


def test_an_evaluation_beside_generation_hides_its_latency_but_not_its_tokens(plan):
    def share(documents):
        sets = f"eval.heldout_documents={documents}", "eval.every=1"
        without = UNMEASURED, "run.steps=100", "checkpoint.every=0", "checkpoint.minutes=0"
        alone = plan(RECIPE, *sets, "--json")["step_seconds"]["evaluation"]
        return (added_seconds(plan, RECIPE, without, *sets) - alone) / (100 * alone)

    assert 0 < share(4) < 0.1 and share(4096) == pytest.approx(1)


def test_a_colocated_step_has_the_memory_of_each_phase_and_the_time_to_change_turns(plan):
    recipe = "qwen3-30b-a3b-base-1node"
    result = plan(recipe, "--json")
    (rank,), phases, seconds = result["stages"], result["phases"], result["step_seconds"]
    assert phases["weights_stay"] and phases["generation"] == 0.8 * 80e9 + 4e9 + 512 * 2**20 + rank["weights"]
    assert phases["update"] > rank["weights"] + rank["gradients"] + rank["optimizer"] > phases["publish"]
    assert result["node_host_bytes"] > 8 * (rank["weights"] + rank["optimizer"])
    assert seconds["switch"] == pytest.approx(2 + 2 * rank["optimizer"] / 25e9)
    assert seconds["total"] == pytest.approx(
        sum(seconds[part] for part in ("generation", "update", "publish", "switch"))
    )

    fuller = plan(recipe, "rollout.memory_share=0.9", "--json")
    assert not fuller["phases"]["weights_stay"] and fuller["step_seconds"]["switch"] > seconds["switch"]
    assert "Lower rollout.memory_share" in plan(recipe, "rollout.memory_share=0.99")
    assert "In a weight sync" in plan(recipe, "rollout.tensor=1", "rollout.servers=8", "--gpu", "70GB")
    assert plan(RECIPE, "--json")["phases"] is None


def test_a_lone_sequence_is_generated_no_faster_than_the_weights_are_read(plan):
    settings = "sft", "selfplay.solver=policy", "selfplay.documents_per_step=1", "selfplay.tasks_per_document=1"
    result = plan(*settings, "selfplay.solutions_per_task=1", "plan.response_share=1", "--json", model=DENSE)
    reading = 2048 * 2 * 8.2e9 / 3.35e12
    assert result["tokens"]["sampled"] == 2048
    assert reading < result["step_seconds"]["generation"] < 2.5 * reading


def test_generation_is_bound_by_latency_and_slowed_by_a_small_cache(plan):
    def seconds(*settings):
        return plan(RECIPE, "rollout.servers=8", "rollout.tensor=2", *settings, "--json")["step_seconds"]["generation"]

    assert seconds("rollout.servers=4") / 2 < seconds() < seconds("rollout.servers=4")
    assert seconds("rollout.tensor=4") < seconds()
    # There are 8 documents, and 64 tasks.
    assert seconds() > seconds("rollout.servers=16") > seconds("rollout.servers=64") == seconds("rollout.servers=128")
    assert seconds("rollout.memory_share=0.43") > 1.3 * seconds()


def test_tokens_count_only_the_roles_and_terms_of_the_run(plan):
    tokens = plan("no-reviewer", "plan.response_share=1", "--json")["tokens"]
    assert (tokens["generations"], tokens["sampled"]) == (64 + 1024, 64 * 1024 + 1024 * 2048)
    assert plan("sft", "--json")["tokens"]["sampled"] == 0
