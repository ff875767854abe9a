from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from megatron_alive.actor import logprobs
from megatron_alive.actor.cpu import add_float32_product
from megatron_alive.actor.rotary import frequencies
from megatron_alive.models.yarn import rotation_magnitude

pytestmark = pytest.mark.gpu_path


ALONE = SimpleNamespace(rank=lambda: 0, size=lambda: 1)


@pytest.mark.parametrize(("keeps_logits", "products"), [(False, 7), (True, 4)])
def test_chunked_logprobs_leave_the_padding_out_of_the_softmax(monkeypatch, keeps_logits, products):
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 36)
    monkeypatch.setattr(logprobs, "_logits", Mock(wraps=logprobs._logits))
    torch.manual_seed(0)
    inputs = hidden, weight = torch.randn(10, 8, requires_grad=True), torch.randn(12, 8, requires_grad=True)
    labels, temperatures, upstream = torch.randint(9, (10,)), torch.rand(10) + 0.5, torch.randn(10)
    weight.main_grad = torch.ones(12, 8)
    ours = logprobs.token_logprobs(hidden, weight, labels, temperatures, logprobs.Head(9, ALONE, False, keeps_logits))
    ours.backward(upstream)
    plain = (hidden @ weight[:9].T / temperatures[:, None]).log_softmax(-1)[range(10), labels]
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
        logprobs.token_logprobs(hidden, weight, labels, torch.ones(10), logprobs.Head(100, ALONE, is_float32, False))
        for is_float32 in (False, True)
    )
    assert (kept - exact).abs().max() < 1e-5 < 1e-2 < (rounded - exact).abs().max()
    ours, plain = (torch.autograd.grad(value.sum(), hidden)[0] for value in (kept, exact))
    torch.testing.assert_close(ours, plain, atol=0.02, rtol=0.01)


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 512}
YARN = {"factor": 40.0, "original_max_position_embeddings": 4096}


@pytest.mark.parametrize(
    ("kind", "scaling"),
    [
        ("default", {}),
        ("linear", {"factor": 4.0}),
        ("llama3", LLAMA3),
        ("yarn", YARN),
        ("yarn", YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False, "attention_factor": 1.2}),
        ("yarn", YARN | {"beta_fast": 1.0, "truncate": False, "mscale": 1.0, "mscale_all_dim": 0.7}),
    ],
)
def test_rotary_frequencies_are_transformers(kind, scaling):
    rope = {"rope_type": kind, "rope_theta": 5e5, **scaling}
    theirs = LlamaRotaryEmbedding(LlamaConfig(head_dim=64, rope_parameters=dict(rope)))
    torch.testing.assert_close(frequencies(rope, 64), theirs.inv_freq, rtol=1e-6, atol=0)
    assert rotation_magnitude(rope) == pytest.approx(theirs.attention_scaling)
