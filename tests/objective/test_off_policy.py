"""The second attempts' correction, against the exact gradient of a policy that writes a single token."""

import torch

from megatron_alive.config.schema import ObjectiveConfig
from megatron_alive.objective.losses import TermTokens, term_loss
from megatron_alive.objective.policy_losses import Responses
from megatron_alive.objective.terms import loss_terms


def expected_gradient(plain, hinted, matches):
    """Each token is one response, weighted by how often the hinted prompt gives it."""
    logits, objective = torch.tensor(plain).log().requires_grad_(), ObjectiveConfig()
    logprobs, hinted = logits.log_softmax(0), torch.tensor(hinted)
    responses = Responses(logprobs, logprobs.detach(), torch.tensor(matches), torch.ones(3, dtype=torch.int64), "retry")
    tokens = TermTokens(responses, weights=hinted, sampler_logprobs=hinted.log())
    loss, measures = term_loss(loss_terms(objective)["retry"], tokens, objective, importance_weights=False)
    assert "gap" not in measures  # That would stop a run.
    return torch.autograd.grad(-loss, logits)[0]


def test_it_is_the_gradient_of_the_plain_prompts_chance_of_a_match_whatever_the_hint_favours():
    # The second token matches too, but is one that only the hint makes likely, such as the start of a citation.
    plain, matches = [0.199, 0.001, 0.8], [1.0, 1.0, 0.0]
    exact = torch.tensor([0.199 * 0.8, 0.001 * 0.8, -0.8 * 0.2])
    for hinted in ([0.8, 0.1, 0.1], [0.1, 0.8, 0.1]):
        torch.testing.assert_close(expected_gradient(plain, hinted, matches), exact)
