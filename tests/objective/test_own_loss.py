"""A user's own policy loss. tests/actor/test_parity.py trains with one."""

from pathlib import Path

import pytest
import torch

from megatron_alive import Responses, UserError
from megatron_alive.objective.policy_losses import check_own_loss, cispo, own_loss

EXAMPLES = Path(__file__).parents[2] / "examples" / "losses.py"


def responses(ratios, advantages, lengths):
    logprobs = torch.full((len(ratios),), -1.0, requires_grad=True)
    old = logprobs.detach() - torch.tensor(ratios).log()
    return Responses(logprobs, old, torch.tensor(advantages), torch.tensor(lengths), "solver")


def test_cispo_clips_a_tokens_weight_and_keeps_its_gradient():
    given = responses([1.5, 1.1, 0.5, 0.5], [2.0, 2.0, -1.0, 0.0], [2, 1, 1])
    losses, clipped = cispo(given, low=0.2, high=0.28)
    losses.sum().backward()
    assert given.logprobs.grad.tolist() == pytest.approx([-2.56, -2.2, 0.8, 0])
    assert clipped.tolist() == [True, False, True, False]


def test_the_example_that_splits_the_responses_starts_again_at_each():
    given = responses([1.0] * 5, [1.0, 1.0, 1.0, -2.0, -2.0], [3, 2])
    own_loss(f"{EXAMPLES}:early_tokens_first", given)[0].sum().backward()
    assert given.logprobs.grad.tolist() == pytest.approx([-1, -0.999, -0.998001, 2, 1.998])


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("given.logprobs.mean()", r"returned a tensor of shape \[\], but must return each token's loss"),
        ("given.logprobs[:, None] * given.advantages", r"of shape \[5, 5\]"),
        ("given.logprobs, {}", "returned tuple"),
        ("-given.old_logprobs * given.advantages", "without a gradient"),
        ("given.log_prob", r"(?s)raised AttributeError: .*'log_prob'.*mine.py\", line 2"),
    ],
)
def test_a_mistake_in_a_loss_is_named_before_any_rank_starts(tmp_path, returned, message):
    (tmp_path / "mine.py").write_text(f"def loss(given):\n    return {returned}\n")
    with pytest.raises(UserError, match=message):
        check_own_loss(f"{tmp_path}/mine.py:loss")


def test_a_loss_that_is_normalised_over_its_call_is_warned_of(tmp_path, capsys):
    for example in ("sapo", "early_tokens_first"):
        check_own_loss(f"{EXAMPLES}:{example}")
    assert not capsys.readouterr().err
    (tmp_path / "whole.py").write_text("def loss(given):\n    return given.logprobs / len(given.logprobs)\n")
    check_own_loss(f"{tmp_path}/whole.py:loss")
    assert "other losses alone than beside another" in capsys.readouterr().err


FAILS_ON_THE_RANKS = """
import os

def loss(given):
    if "RANK" in os.environ:
        raise ValueError("only on real samples")
    return -given.logprobs * given.advantages
"""


@pytest.mark.slow
def test_a_loss_that_fails_on_the_last_stage_ends_the_run_with_its_line(replay, tmp_path):
    (tmp_path / "mine.py").write_text(FAILS_ON_THE_RANKS)
    output = replay("objective.loss=mine.py:loss", "parallel.pipeline=2", status=2)
    assert "objective.loss raised ValueError: only on real samples" in output and 'mine.py", line 6' in output


def test_a_run_tries_its_loss_before_it_makes_its_folder(replay, tmp_path):
    (tmp_path / "mean.py").write_text("def loss(given):\n    return given.logprobs.mean()\n")
    assert "must return each token's loss" in replay("objective.loss=mean.py:loss", status=2)
    assert not (tmp_path / "run").exists()
