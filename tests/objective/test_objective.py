"""Cases worked out by hand."""

import math

import numpy as np
import pytest
import torch

from megatron_alive.config.schema import ObjectiveConfig
from megatron_alive.objective import losses, policy_losses
from megatron_alive.objective.advantages import advantages
from megatron_alive.objective.samples import Sample, split_into_updates


def test_advantages_use_the_sample_deviation():
    # Mean 1/4; squares 9/16 + 3/16, over 3, give a deviation of 1/2.
    assert advantages([1, 0, 0, 0]) == pytest.approx([0.75 / 0.500001, *[-0.25 / 0.500001] * 3], rel=1e-12)


def test_equal_rewards_give_exactly_zero():
    assert advantages([0.1] * 3) == [0.0] * 3


def test_gspo_averages_the_log_ratio_over_each_sequence():
    new, lengths = torch.tensor([0.1, 0.3, 0.1, 0.1, 0.1, 0.1], requires_grad=True), torch.tensor([2, 4])
    ratios = policy_losses.sequence_ratios(new, torch.zeros(6), lengths)
    assert ratios.tolist() == pytest.approx([math.exp(0.2)] * 2 + [math.exp(0.1)] * 4)
    (ratios[:2].mean() + ratios[2:].mean()).backward()
    assert new.grad.tolist() == pytest.approx([math.exp(0.2) / 2] * 2 + [math.exp(0.1) / 4] * 4)


def test_the_clip_stops_only_a_ratio_that_has_moved_the_way_of_its_advantage():
    ratios = torch.tensor([1.5, 1.25, 0.5, 0.5, 0.85, 9.0], requires_grad=True)
    loss, clipped = policy_losses.clipped_surrogate(ratios, torch.tensor([2.0, 2, 2, -1, -1, -1]), low=0.2, high=0.28)
    gain = -loss
    assert gain.tolist() == pytest.approx([2.56, 2.5, 1, -0.8, -0.85, -9])
    assert clipped.tolist() == [True, False, False, True, False, False]
    gain.sum().backward()
    assert ratios.grad.tolist() == [0, 2, 2, 0, -1, -1]


def test_k3_and_truncated_importance_weights():
    half, quarter = torch.tensor(0.5).log(), torch.tensor(0.25).log()
    assert float(losses.kl_estimate(quarter, half)) == pytest.approx(2 - math.log(2) - 1)
    assert losses.truncated_importance_weights(torch.tensor([0.1, 0.9]).log(), quarter).tolist() == pytest.approx(
        [0.4, 2]
    )


def sample(document, term, advantage=None, logprobs=None):
    return Sample(document, term, np.ones(1, np.int32), np.ones(1, np.int32), advantage, logprobs)


def weights(samples, **objective):
    updates = split_into_updates(samples, ObjectiveConfig(**objective))
    return [[(item.sample.document, item.sample.term, item.loss_weight) for item in update] for update in updates]


def test_a_sample_without_advantage_is_not_run_but_stays_in_the_divisor():
    samples = [sample(0, "solver", a) for a in (1.0, 0.0, 0.0, 0.0)] + [sample(0, "fcp")] * 2
    assert weights(samples) == [[(0, "solver", 1 / 4), (0, "fcp", 0.5 / 2), (0, "fcp", 0.5 / 2)]]
    for more in ({"solver_kl": 0.1}, {"entropy_bonus": 0.1}, {"loss": "own.py:loss"}):
        assert len(weights(samples, **more)[0]) == 6


def test_updates_take_consecutive_documents_and_have_their_own_divisors():
    samples = [sample(document, "solver", 1.0) for document in (3, 0, 1, 1, 1, 2)]
    first, second = weights(samples, updates_per_step=2)
    assert first == [(document, "solver", 1 / 4) for document in (0, 1, 1, 1)]
    assert second == [(3, "solver", 1 / 2), (2, "solver", 1 / 2)]


def test_a_step_with_nothing_to_learn_still_measures_the_gap():
    assert weights([sample(0, "solver", 0.0, np.zeros(1, np.float32))] * 3) == [[(0, "solver", 0.0)]]


def test_a_capped_kl_estimate_is_the_plain_one_below_the_cap_and_has_no_gradient_beyond():
    logprobs = torch.tensor([-1.0, -3.0, -20.0, -200.0, 0.0], requires_grad=True)
    estimate = losses.kl_estimate(logprobs, torch.tensor([0, 0, 0, 0, -30.0]), cap=10)
    estimate.sum().backward()
    assert estimate.tolist() == pytest.approx([math.e - 2, 10, 10, 10, 10])
    assert logprobs.grad.tolist() == pytest.approx([1 - math.e, 0, 0, 0, 0])
