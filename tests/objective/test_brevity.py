"""FCP must not reward short outputs. A policy with one parameter writes a short or a long solution."""

import numpy as np
import pytest
import torch

from megatron_alive.config.schema import ObjectiveConfig
from megatron_alive.objective.losses import likelihood_loss
from megatron_alive.objective.samples import Sample, split_into_updates

SHORT, LONG = 20, 200


def chance_of_a_long_solution(averaging):
    """The first token settles the length, and the others are certain. The critique changes no probability."""
    rng, logit = np.random.default_rng(0), torch.zeros((), requires_grad=True)
    optimizer = torch.optim.Adam([logit], lr=0.02)
    for _ in range(100):
        lengths = np.where(rng.random(256) < logit.sigmoid().item(), LONG, SHORT)
        solutions = [np.zeros(length, np.int32) for length in lengths]
        samples = [Sample(0, "fcp", ids[:1], ids) for ids in solutions]
        samples += [Sample(0, "solver", ids[:1], ids, advantage=0.0) for ids in solutions]  # flat rewards
        (update,) = split_into_updates(samples, ObjectiveConfig(averaging=averaging))
        is_long = torch.tensor([len(item.sample.response_ids) == LONG for item in update])
        token_weights = torch.tensor([item.loss_weight / len(item.sample.response_ids) for item in update])
        first_tokens = torch.nn.functional.logsigmoid(torch.where(is_long, logit, -logit))
        optimizer.zero_grad()
        (token_weights * likelihood_loss(first_tokens)).sum().backward()
        optimizer.step()
    return logit.sigmoid().item()


@pytest.mark.parametrize("averaging", ["auto", "token"])
def test_a_mean_over_tokens_leaves_the_length_alone(averaging):
    assert chance_of_a_long_solution(averaging) == pytest.approx(0.5, abs=0.1)


def test_a_mean_over_each_sequence_shortens_outputs():
    assert chance_of_a_long_solution("sequence") < 0.2
