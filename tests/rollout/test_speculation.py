"""Speculative decoding by n-grams, which vLLM has only in the GPU's model runner. Triton interprets that on the CPU."""

import asyncio
import os
import re
import sys
from dataclasses import replace
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
from transformers import TopPLogitsWarper

from megatron_alive import load_config
from megatron_alive.base.key import authorization
from megatron_alive.config.variants import served_model
from megatron_alive.driver.inputs import ModelInputs
from megatron_alive.models.architecture import read_architecture
from megatron_alive.rollout import command
from megatron_alive.rollout.client import Client
from megatron_alive.rollout.request import Request
from tests.rollout.test_families import TOLERANCE
from tests.rollout.test_weight_check import Server
from tests.support.models import load_model
from tools.bench.ours import started

pytestmark = [pytest.mark.slow, pytest.mark.extended]

# Tokens that the model likes, so that its n-grams come again.
PROMPT = np.array([ord(character) - ord("!") for character in "abcd01aab0d1cc" * 3], np.int32)
TEMPERATURE, TOP_P = 0.3, 0.8
LARGEST_DEVIATIONS = 4


@pytest.fixture
def speculating(tmp_path, monkeypatch):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {sys.executable} -m tests.support.gpu.interpreted_server "$@"\n')
    python.chmod(0o700)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    monkeypatch.setattr(command, "device_problems", lambda *_: [])

    def start(model, *settings):
        small = "rollout.cpu_cache_gb=1", "rollout.arguments=[--max-num-seqs=16, --max-num-batched-tokens=256]"
        own = f"rollout.python={python}", "rollout.speculative_tokens=2", "model.dtype=float32"
        config = load_config(f"model.path={model}", *small, *own, *settings)
        return started(
            config, ModelInputs(served_model(str(model), config.rollout), model, read_architecture(model), context=128)
        )

    return start


def counted(url, name):
    text = httpx.get(f"{url}/metrics", headers=authorization()).text
    return float(re.search(rf"^vllm:spec_decode_num_{name}_total\S* (\S+)", text, re.MULTILINE)[1])


def deviations(happened, probabilities):
    """By how many standard deviations the number of events is from what their probabilities lead one to expect."""
    return float((happened.sum() - probabilities.sum()).abs() / (probabilities * (1 - probabilities)).sum().sqrt())


@pytest.mark.parametrize(("family", "wants_routes"), [("mistral", False), ("qwen3_moe", True)])
def test_samples_follow_the_nucleus_and_have_the_whole_distributions_logprobs(speculating, tiny, family, wants_routes):
    """All but the first request start from a fork with one token to compute, which vLLM pads with empty guesses."""
    folder = tiny(family, babbles=True)
    with speculating(folder, *["actor.replay_routing=sampler"] * wants_routes) as policies:
        asyncio.run(policies.publish(0))
        assert Server(folder, policies.main.servers.destination()).sync() == []

        async def sample():
            request = Request(PROMPT, 10, TEMPERATURE, 0, top_p=TOP_P, wants_routes=wants_routes)
            async with policies.main.servers.client(Client, 16) as client:
                first = await client.generate(request)
                return [
                    first,
                    *await asyncio.gather(*(client.generate(replace(request, seed=n)) for n in range(1, 48))),
                ]

        answers = asyncio.run(sample())
        url = policies.main.servers.urls[0]
        assert 30 < counted(url, "accepted_tokens") < counted(url, "draft_tokens") / 2
    assert {answer.cached_tokens for answer in answers[1:]} == {32 if wants_routes else len(PROMPT) - 1}

    ids = torch.tensor(np.array([[*PROMPT, *answer.ids] for answer in answers]), dtype=torch.int64)
    with torch.no_grad():
        output = load_model(folder)(ids[:, :-1], output_router_logits=wants_routes)
    logits, sampled, before = (
        output.logits[:, len(PROMPT) - 1 :] / TEMPERATURE,
        ids[:, len(PROMPT) :],
        ids[:, len(PROMPT) - 1 : -1],
    )

    def of(tokens, values):
        return values.gather(-1, tokens[..., None])[..., 0]

    reported = np.array([answer.logprobs for answer in answers])
    assert np.abs(of(sampled, logits.log_softmax(-1)).numpy() - reported).max() < TOLERANCE
    nucleus = TopPLogitsWarper(TOP_P)(None, logits.flatten(0, 1)).softmax(-1).view_as(logits)
    assert of(sampled, nucleus).min() > 0
    # Without a match, the guess is the last token again. So a wrong check makes too many repeats, or too few.
    assert deviations(sampled == before, of(before, nucleus)) < LARGEST_DEVIATIONS
    for token in sampled.flatten().bincount().topk(4).indices:
        assert deviations(sampled == token, nucleus[..., token]) < LARGEST_DEVIATIONS
        assert not deviations(sampled[:, 0] == token, nucleus[:, 0, token]) > LARGEST_DEVIATIONS
    if wants_routes:
        chosen = torch.stack(output.router_logits, 1).topk(2).indices.sort().values
        assert np.array_equal(np.sort(np.concatenate([answer.routes for answer in answers])), chosen)
