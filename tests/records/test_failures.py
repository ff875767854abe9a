from functools import partial

import pytest

from megatron_alive.records import failures as module
from megatron_alive.records.failures import Sizes, steps_without_usable_task

failures = partial(module.failures, sizes=Sizes(tasks=8, solutions=16, solver_tokens=2048))

HEALTHY = {
    "rate/duplicate": 0.2, "rate/invalid": 0.1, "rate/unsolved": 0.3, "review_margin": 0.5, "entropy": 1.0,
    "clipped": 0.2, "clipped/update_1": 0.0, "clipped/update_2": 0.4,
    "rate/usable": 0.4, "rate/cut_off/solver": 0.1, "length/solver": 300, "rate/unreadable": 0.1,
    "tokens/generated": 100,
    "rate/revealing": 0.1, "review_score/wrong": 0.2, "advantage/unsolved": 0.3, "trained/fcp": 9, "trained/solver": 9,
}  # fmt: skip


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("collapse", {"rate/duplicate": 0.85}),
        ("invalid", {"rate/invalid": 0.8}),
        ("unsolvable", {"rate/unsolved": 0.95}),
        ("unusable", {"rate/usable": 0.0}),
        ("cut_off/solver", {"rate/cut_off/solver": 1.0}),
        ("brief", {"length/solver": 50}),
        ("unreadable", {"rate/unreadable": 0.9}),
        ("scores", {"review_margin": 0.0}),
        ("revealing", {"rate/revealing": 0.9}),
        ("lenient", {"review_score/wrong": 0.8}),
        ("unmatched", {"advantage/unsolved": 0.9}),
        ("entropy", {"entropy": 0.1}),
        ("clipped", {"clipped": 0.48, "clipped/update_2": 0.96}),
    ],
)
def test_each_failure_is_found_when_it_lasts_and_forgotten_when_it_is_over(name, change):
    good, bad = [HEALTHY] * 5, [HEALTHY | change] * 5
    assert list(failures(good + bad)) == [name]
    assert failures(good + bad[:1]) == failures(good + bad + good) == {}


def test_a_run_with_mostly_invalid_or_unsolved_tasks_and_solutions_of_three_tokens_is_warned_of_each():
    step = HEALTHY | {"rate/invalid": 0.6, "rate/unsolved": 0.79, "rate/usable": 0.084, "length/solver": 3}
    assert set(failures([step] * 5)) == {"invalid", "unsolvable", "unusable", "brief"}


def test_the_limits_follow_from_the_sizes_of_the_groups():
    step, small = HEALTHY | {"rate/duplicate": 0.6, "rate/unsolved": 0.7}, Sizes(3, 4, 2048)
    assert list(failures([step])) == ["unsolvable"]
    assert list(failures([step], sizes=small)) == ["collapse"]  # With three tasks, two thirds is the most.


def test_only_steps_in_a_row_that_teach_nothing_are_counted():
    wasted = {"rate/usable": 0, "terms/policy": 2, "trained/fcp": 5}
    assert steps_without_usable_task([wasted, HEALTHY, wasted, wasted]) == 2
    for last in (HEALTHY, wasted | {"trained/distill": 9}, wasted | {"terms/policy": 0}, {"trained/solver": 0}):
        assert steps_without_usable_task([wasted, last]) == 0
    assert steps_without_usable_task([wasted | {"trained/retry": 1}, wasted | {"trained/reviewer": 4}]) == 1


def test_what_was_not_measured_is_no_failure():
    assert failures([]) == failures([dict.fromkeys(HEALTHY)]) == {}


def test_a_term_that_does_not_train_cannot_be_misled():
    untrained = {"rate/revealing": 1, "advantage/unsolved": 1, "trained/fcp": 0, "trained/solver": 0}
    assert failures([HEALTHY | untrained] * 5) == {}


@pytest.mark.parametrize(
    ("name", "change"), [("diverged", {"skipped_updates": 1, "grad_norm": None}), ("out_of_range", {"entropy": 1e308})]
)
def test_one_step_is_enough_to_warn_of_divergence(name, change):
    good, bad = [HEALTHY] * 5, [HEALTHY | change]
    assert failures(good + bad).keys() == failures(good + bad * 5).keys() == {name}
    assert failures(bad + good) == {}


def test_a_step_whose_weights_diverged_is_named():
    found = failures([{"step": 1}, {"step": 2, "diverged": 1}])
    assert "The weights diverged in step 2" in found["diverged"]
