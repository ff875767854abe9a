"""Our patches of the parts of vLLM that only a GPU server runs. test_server.py shows the same of a real server."""

from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from megatron_alive.rollout.vllm_plugin import patches

pytestmark = [pytest.mark.slow, pytest.mark.gpu_path]


def test_the_gpu_sampler_draws_from_the_nucleus_and_keeps_the_whole_distribution(monkeypatch):
    """The Triton kernel that draws is replaced by one that takes the least likely token that it may."""
    from vllm.v1.worker.gpu.sample import sampler as gpu
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    monkeypatch.setattr(gpu, "gumbel_sample", lambda logits, *_, **__: logits.nan_to_num(neginf=9).argmin(-1))
    probabilities = torch.tensor([[0.5, 0.3, 0.15, 0.05]] * 2)

    def sample(sampler, top_p):
        sampler.apply_sampling_params = lambda logits, *_, **__: logits
        sampler.logprobs_mode, sampler.use_flashinfer, sampler.use_fp64_gumbel = "processed_logprobs", True, False
        sampler.sampling_states = SimpleNamespace(
            get_top_k_top_p=lambda *_: (None, top_p, True),
            temperature=SimpleNamespace(gpu=None),
            seeds=SimpleNamespace(gpu=None),
        )
        tokens, logits = sampler.sample(probabilities.log(), *[None] * 7, return_logprobs=True)
        return tokens.tolist(), logits.softmax(-1)

    def loaded(sampler):
        runner = SimpleNamespace()
        worker = SimpleNamespace(model_runner=runner, load_model=lambda: setattr(runner, "sampler", sampler))
        WorkerWrapperBase.load_model(SimpleNamespace(worker=worker))
        return runner.sampler

    top_p = torch.tensor([0.7, 0.9])
    _, renormalised = sample(object.__new__(gpu.Sampler), top_p)
    assert renormalised[0].tolist() == pytest.approx([0.625, 0.375, 0, 0]), "vLLM no longer needs the patch."

    monkeypatch.setattr(WorkerWrapperBase, "load_model", None, raising=False)
    patches.report_logprobs_before_top_p()
    assert loaded(None) is None
    for nucleus, least_likely in ((top_p, [1, 2]), (None, [3, 3])):
        tokens, reported = sample(loaded(object.__new__(gpu.Sampler)), nucleus)
        assert tokens == least_likely
        torch.testing.assert_close(reported, probabilities)


def test_guesses_are_checked_against_the_nucleus_and_the_whole_distribution_is_kept(monkeypatch):
    """Only the Triton kernel that checks is replaced, by one that counts the tokens that it may take."""
    from vllm.v1.worker.gpu.sample.states import SamplingStates
    from vllm.v1.worker.gpu.spec_decode import rejection_sampler as gpu
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    monkeypatch.setattr(gpu, "rejection_sample", lambda logits, *_, **__: (logits.isfinite().sum(-1), None))
    monkeypatch.setattr(WorkerWrapperBase, "load_model", None, raising=False)
    patches.report_logprobs_before_top_p()
    probabilities, requests = torch.tensor([[0.5, 0.3, 0.15, 0.05]]), np.array([0])

    def verify(top_p, is_patched):
        states = Mock(top_p=SimpleNamespace(np=np.array([top_p])))
        states.get_top_k_top_p.return_value = None, torch.tensor([top_p]), True
        states.apply_top_k_top_p = partial(SamplingStates.apply_top_k_top_p, states)
        sampler = Mock(sampling_states=states, may_mask_logits=np.array([True]), trace_replay_state=None)
        sampler.apply_sampling_params = lambda logits, *_: states.apply_top_k_top_p(logits, None, requests)
        verifier = gpu.RejectionSampler(sampler, Mock(rejection_sample_method="standard"), "cpu")
        if is_patched:
            runner = SimpleNamespace(sampler=None, rejection_sampler=verifier)
            WorkerWrapperBase.load_model(SimpleNamespace(worker=Mock(model_runner=runner)))
        logits, allowed, _ = verifier._verify(probabilities.log(), *[None] * 5, requests, *[None] * 3)
        return allowed.item(), pytest.approx(logits.softmax(-1)[0].tolist())

    assert verify(0.7, is_patched=False) == (2, [0.625, 0.375, 0, 0]), "vLLM no longer needs the patch."
    assert verify(0.7, is_patched=True) == (2, [0.5, 0.3, 0.15, 0.05])
    assert verify(1.0, is_patched=True) == (4, [0.5, 0.3, 0.15, 0.05])
