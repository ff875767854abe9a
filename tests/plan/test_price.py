"""A price, against cases that are worked out by hand, and against the update that was timed on a GPU."""

import json

import pytest

from megatron_alive import load_config
from megatron_alive.plan.price import ApiUse, evaluation_price, run_price, span, total_price
from tests.plan.conftest import APART
from tests.support.configs import MODELS

BACKBONE = "qwen3-4b", *APART, "eval.heldout_documents=0"
TEACHER = "teacher.model=stand-in"
# The servers and the trainer take no time, and a reply of 1,000 tokens takes 10 s.
ONLY_WAITING = (
    "plan.sampled_tokens_per_second=1e18", "plan.trained_tokens_per_second=1e18", "plan.response_share=0.5",
    "teacher.max_tokens=2000", "plan.teacher_tokens_per_second=100", TEACHER,
)  # fmt: skip


def price(*settings, **options):
    return run_price(load_config(*BACKBONE, *settings), **options)


@pytest.mark.parametrize(
    ("settings", "calls", "seconds"),
    [
        (["external"], 2048 * 1024, 2048 * 32 * 10),  # 1,024 reviews a step, 32 at a time
        (["paper"], 256 * 1024, 256 * 32 * 10),
        (["external", "teacher.max_requests=1000"], 2048 * 1024, 2048 * 2 * 10),
        (["external", "teacher.reviews_per_step=64"], 2048 * 64, 2048 * 2 * 10),
        (["external", "teacher.options={max_completion_tokens: 500}"], 2048 * 1024, 2048 * 32 * 2.5),
        (["paper", "teacher.stage=generate"], 256 * 1024, 0),
        (["paper", "teacher.stage=train"], 0, 0),
        (["external", "teacher.stage=train"], 1792 * 1024, 1792 * 32 * 10),
        (["external", "run.replay=recorded"], 0, 0),
        (["grpo"], 0, 0),
    ],
)
def test_all_sixteen_gpus_wait_for_the_teacher(settings, calls, seconds):
    found = price(*settings, *ONLY_WAITING)
    assert found.teacher.calls == calls
    assert found.waiting_gpu_hours == pytest.approx([16 * seconds / 3600] * 2)
    assert found.gpu_hours[0] > 16 * seconds / 3600


def test_the_plan_gives_the_gpu_hours_with_the_wait(alive):
    settings = "plan", *BACKBONE, "external", *ONLY_WAITING
    result, text = json.loads(alive(*settings, "--json")[1]), alive(*settings)[1]
    assert result["hours"] == pytest.approx(2048 * 320 / 3600)
    assert 2912 < result["gpu_hours_range"][0] < result["gpu_hours_range"][1] < 3000
    assert result["price"]["teacher"]["output_tokens"] == 1000 * result["teacher_calls"] == 1000 * 2048 * 1024
    assert "of which 2,913 wait for an API" in text and "2,097M output tokens" in text
    assert "100 tokens a second, by plan.teacher_tokens_per_second" in " ".join(text.split())


def test_an_external_constructor_is_waited_for_too():
    found = price("external-constructor", *ONLY_WAITING[:3], "plan.constructor_tokens_per_second=64")
    assert (found.constructor.calls, found.constructor.output_tokens) == (2048 * 64, 2048 * 64 * 1024)
    assert found.waiting_gpu_hours == pytest.approx([16 * 2048 * 2 * 16 / 3600] * 2)


def test_a_lag_hides_a_teacher_behind_the_update_but_cannot_make_it_faster(alive):
    def hours(update_seconds, lag):
        settings = "plan", *BACKBONE, "only-reviewer", *ONLY_WAITING, f"rollout.max_staleness={lag}", "--json"
        trained = json.loads(alive(*settings)[1])["tokens"]["trained"]
        return json.loads(alive(*settings, f"plan.trained_tokens_per_second={trained / update_seconds}")[1])["hours"]

    steps = [hours(*case) * 3600 / 2048 for case in ((100, 0), (100, 2), (400, 2))]
    assert steps == pytest.approx([420, 320, 400])


@pytest.mark.parametrize("schedule", ["rollout.max_staleness=0", "rollout.max_staleness=2", "rollout.colocate=true"])
def test_external_costs_more_than_self_unless_the_teacher_is_that_fast(schedule):
    own, external = (price(recipe, TEACHER, schedule).gpu_hours for recipe in ("paper", "external"))
    assert external[0] > 2 * own[0] and external[1] > 2 * own[1]
    fast = TEACHER, schedule, "plan.teacher_tokens_per_second=1e6"
    assert price("external", *fast).expected_gpu_hours < price("paper", *fast).expected_gpu_hours


def test_a_shared_warm_up_and_its_branch_cost_what_the_whole_run_does_and_one_more_start():
    settings = "external", TEACHER, "eval.benchmarks=[gsm8k]", "eval.every=64", "checkpoint.every=64"
    settings += ("checkpoint.minutes=0", "plan.sampled_tokens_per_second=1e4")
    whole, parts = price(*settings), [price(*settings, last_step=256), price(*settings, after_step=256)]
    total, last_save = total_price(parts), 14 * 4_022_468_096 / 2e9  # No generation hides a job's last.
    assert total.teacher == whole.teacher and parts[0].teacher.calls == 256 * 1024
    assert total.expected_gpu_hours - whole.expected_gpu_hours == pytest.approx(16 * (300 + last_save) / 3600)
    assert total.gpu_hours == pytest.approx([sum(ends) for ends in zip(*(own.gpu_hours for own in parts), strict=True)])
    assert len(total.basis) == len(whole.basis) and "GPU(s)" not in total.describe()
    assert price("paper", TEACHER, after_step=300).teacher == ApiUse()
    assert price(*settings, after_step=2048).gpu_hours == (0, 0)


def test_r_zero_is_charged_by_its_turns(alive):
    """Of 25 steps, 10 write 64 problems and vote 10 times on each. The other 15 also solve each 16 times."""
    rates = "plan.sampled_tokens_per_second=1000", "plan.trained_tokens_per_second=1e18", "plan.response_share=1"
    result = json.loads(alive("plan", *BACKBONE, "r-zero", *rates, "run.steps=25", "--json")[1])
    tokens = 25 * 64 * (1024 + 10 * 2048) + 15 * 64 * 16 * 2048
    assert result["hours"] == pytest.approx(tokens / 1000 / 3600)
    assert result["price"]["gpus"] == 32


def test_every_gpu_that_a_job_holds_counts():
    assert price("rollout.servers=1").gpus == 16  # on two nodes, though it uses nine
    assert price("rollout.servers=1", "parallel.data=2").gpus == 3
    held = price("rollout.servers=1", "parallel.data=2", "plan.exclusive=true")
    assert held.gpu_hours == pytest.approx([8 * hours for hours in held.hours])


def test_the_refills_of_dapo_are_in_the_high_end():
    plain, refilled = price("paper"), price("dapo")
    assert refilled.hours[0] == plain.hours[0] and 3 < refilled.hours[1] / plain.hours[1] < 4


def test_a_cap_on_the_teachers_tokens_that_would_stop_the_run_is_named():
    assert "would stop the run" in price("paper", TEACHER, "teacher.max_total_tokens=1000000").basis[-1]
    assert "would stop" not in str(price("paper", TEACHER, "teacher.max_total_tokens=10000000000").basis)


def test_an_evaluation_is_priced_by_its_benchmarks_sizes_and_samples(tmp_path):
    def evaluation(*settings):
        return evaluation_price(load_config("model.path=Qwen/Qwen3-4B-Base", "plan.response_share=0.25", *settings))

    aime, table = evaluation("eval.benchmarks=[aime24]"), evaluation("eval.benchmarks=[table1]")
    assert (aime.gpus, aime.disk_bytes) == (1, 4 * 30 * 32 * (256 + 1024))
    answers = 12_032 + 26_529 + 4520 + 500 + 1319 + 30 * 32
    # One H100 decodes a model of this size at some thousands to some tens of thousands of tokens a second.
    assert table.hours[0] < answers * 1024 / 10_000 / 3600 < table.hours[1]
    eight = evaluation("eval.benchmarks=[table1]", "rollout.servers=8")
    assert eight.hours[1] < table.hours[1] / 4 and eight.gpu_hours[1] > table.gpu_hours[1]
    own = evaluation("eval.benchmarks=[mine]", f"eval.data={{mine: {tmp_path / 'mine.jsonl'}}}")
    assert "leaves out mine" in own.basis[-1]


def test_the_update_that_was_timed_on_an_h200_lies_inside_the_range(tmp_path):
    """docs/reference/results.md has its work and its time. The update is nearly all of each of these steps."""
    model = MODELS["Qwen/Qwen3-30B-A3B-Base"][0] | {"num_hidden_layers": 4, "vocab_size": 12_544}
    (tmp_path / "config.json").write_text(json.dumps(model))
    settings = [
        "no-constructor", f"model.path={tmp_path}", "run.replay=recorded", "plan.gpu=h200", "actor.recompute=true",
        "selfplay.documents_per_step=1", "selfplay.tasks_per_document=4", "plan.response_share=1",
        "data.max_tokens=900",
        "prompts.solver.max_tokens=1024", "prompts.reviewer.max_tokens=256", "checkpoint.every=0", "run.steps=1000000",
    ]  # fmt: skip
    least, most = (hours * 3600 / 1e6 for hours in run_price(load_config(*settings)).hours)
    assert least < 1.29 < 0.9 * most


def test_a_range_is_written_without_an_exponent():
    assert [span(ends) for ends in ((1e-7, 0.123), (9.96, 1234.5), (3, 3))] == ["0 to 0.12", "10 to 1,234", "3"]
