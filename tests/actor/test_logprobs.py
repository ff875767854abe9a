from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from megatron_alive.actor import logprobs
from megatron_alive.actor.patches.cpu import add_float32_product

pytestmark = pytest.mark.gpu_path


ALONE = SimpleNamespace(rank=lambda: 0, size=lambda: 1)


@pytest.mark.parametrize("with_entropy", [False, True])
@pytest.mark.parametrize(("keeps_logits", "products"), [(False, 7), (True, 4)])
def test_chunked_logprobs_leave_the_padding_out_of_the_softmax(monkeypatch, keeps_logits, products, with_entropy):
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 36)
    monkeypatch.setattr(logprobs, "_logits", Mock(wraps=logprobs._logits))
    torch.manual_seed(0)
    inputs = hidden, weight = torch.randn(10, 8, requires_grad=True), torch.randn(12, 8, requires_grad=True)
    labels, temperatures, upstream = torch.randint(9, (10,)), torch.rand(10) + 0.5, torch.randn(10)
    weight.main_grad = torch.ones(12, 8)
    head = logprobs.Head(9, ALONE, False, keeps_logits)
    scores = logprobs.token_scores(hidden, weight, labels, temperatures, head, with_entropy)
    policy = torch.distributions.Categorical(logits=hidden @ weight[:9].T / temperatures[:, None])
    ours, plain = scores.logprobs, policy.log_prob(labels)
    if with_entropy:
        bonus = torch.rand(10)
        ours, plain = ours + bonus * scores.entropy, plain + bonus * policy.entropy()
    ours.backward(upstream)
    expected = [plain, *torch.autograd.grad(plain, inputs, upstream)]
    torch.testing.assert_close([ours, hidden.grad, weight.main_grad - 1], expected)
    assert logprobs._logits.call_count == products


def test_a_float32_head_does_not_round_its_logits(monkeypatch):
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 400)
    add_float32_product()
    torch.manual_seed(0)
    hidden, weight = torch.randn(10, 64).bfloat16().requires_grad_(), torch.randn(100, 64).bfloat16()
    labels = torch.randint(100, (10,))
    exact = (hidden.double() @ weight.double().T).log_softmax(-1)[range(10), labels]
    rounded, kept = (
        logprobs.token_scores(
            hidden, weight, labels, torch.ones(10), logprobs.Head(100, ALONE, is_float32, False)
        ).logprobs
        for is_float32 in (False, True)
    )
    assert (kept - exact).abs().max() < 1e-5 < 1e-2 < (rounded - exact).abs().max()
    ours, plain = (torch.autograd.grad(value.sum(), hidden)[0] for value in (kept, exact))
    torch.testing.assert_close(ours, plain, atol=0.02, rtol=0.01)
