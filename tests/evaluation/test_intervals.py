import numpy as np
import pytest

from megatron_alive.base.intervals import accuracy, paired_difference


def test_independent_answers_get_wilsons_interval():
    """Newcombe's worked examples (1998): 81 of 263, and 0 of 20."""
    assert accuracy([True] * 81 + [False] * 182, range(263)) == pytest.approx((0.308, 0.2553, 0.3662), abs=1e-4)
    assert accuracy([False] * 20, range(20)) == pytest.approx((0, 0, 0.1611), abs=1e-4)


def test_repeating_each_answer_adds_no_certainty():
    verdicts = [True] * 7 + [False] * 13
    assert accuracy(verdicts * 8, [*range(20)] * 8) == pytest.approx(accuracy(verdicts, range(20)))


def test_the_intervals_cover_the_truth_about_as_often_as_they_claim():
    rng, covered = np.random.default_rng(0), []
    for _ in range(600):
        ease = rng.beta(1, 3, (60, 1))  # of each question; the mean is 1/4
        before, after = rng.random((60, 4)) < ease, rng.random((60, 4)) < 0.2 + 0.8 * ease
        _, low, high = accuracy(before.flatten().tolist(), np.arange(60).repeat(4).tolist())
        _, least, most = paired_difference(before.mean(1).tolist(), after.mean(1).tolist())
        covered.append((low <= 0.25 <= high, least <= 0.15 <= most))
    assert np.mean(covered, axis=0) == pytest.approx([0.95, 0.95], abs=0.03)


def test_models_that_agree_on_few_questions_are_not_known_to_be_equal():
    mean, low, high = paired_difference([1, 0] * 15, [1, 0] * 15)
    assert low < -0.05 < mean == 0 < 0.05 < high


def test_masks_that_change_together_widen_the_interval_of_a_difference():
    """Ten copies of each of 200 questions say no more than the 200 do."""
    before, after = [0, 1, 0, 0] * 50, [1, 0, 1, 0] * 50
    _, low, high = paired_difference(before, after)
    assert paired_difference(before * 10, after * 10, list(range(200)) * 10)[1:] == pytest.approx(
        (low, high), abs=0.005
    )
    assert paired_difference(before, after, range(200))[1:] == (low, high)
