"""Publishing a model with the tensors of Qwen3-30B-A3B, but tiny ones, so that the time is Python's."""

import asyncio
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from megatron_alive import load_config
from megatron_alive.config.variants import resolve
from megatron_alive.driver.inputs import ModelInputs
from megatron_alive.driver.policies import Policies
from megatron_alive.models.architecture import read_architecture
from megatron_alive.models.locate import locate_model
from megatron_alive.models.table import hf_shapes, served_shapes
from megatron_alive.objective.samples import Sample
from megatron_alive.rollout.client import Client
from megatron_alive.rollout.request import Request
from tools.bench.figures import REPEATS, Figure, timed
from tools.bench.nccl_on_cpu import started_with_nccl
from tools.bench.work import SMOL, random_model

SIZES = {"hidden_size": 32, "moe_intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}


def measure(scratch: Path) -> Iterator[Figure]:
    """Always on the CPU. Between publishes the trainer takes a large step, which the server must then have."""
    sizes = SIZES | EXPERTS | {"head_dim": 32, "vocab_size": 49152, "initializer_range": 0.1}
    torch.manual_seed(0)
    folder = random_model(scratch, "qwen3_moe", torch.float32, num_hidden_layers=48, **sizes)
    for file in locate_model(SMOL, ["tokenizer*"]).glob("tokenizer*"):  # A server wants one.
        (folder / file.name).symlink_to(file)
    config = load_config(f"model.path={folder}", "model.dtype=float32", "rollout.cpu_cache_gb=1", "optimizer.lr=1e-3")
    model, seconds, gaps = read_architecture(folder), [], []
    with started_with_nccl(config, ModelInputs(resolve(config).models[0], folder, model, context=256)) as policies:
        asyncio.run(policies.publish(0))  # This also waits for the server, and forms the group.
        gap_then_update(policies, 1)
        for step in range(1, REPEATS + 1):
            seconds.append(timed(lambda: asyncio.run(policies.publish(step))))  # noqa: B023
            gaps.append(gap_then_update(policies, step + 1))
        stale = gap_then_update(policies, REPEATS + 2)
    details = f"{len(served_shapes(model))} tensors in place of {len(hf_shapes(model)):,}"
    yield Figure("Publishing 48 layers of 128 experts by NCCL's calls", seconds, "{:.2f} s", at_most=3, details=details)
    details = f"{stale:.0e} without the publish"
    yield Figure("The log-probabilities' gap afterwards", gaps, "{:.0e}", at_most=1e-4, details=details)


def gap_then_update(policies: Policies, step: int) -> float:
    """Samples from every server, and returns by how much the trainer's log-probabilities differ before it updates."""
    policy, published = policies.main, policies.published_step
    assert published is not None
    prompt, versions = np.arange(40, dtype=np.int32), policy.versions(published, published)

    async def sample() -> list[Sample]:
        async with policy.servers.client(Client, 8) as client:
            requests = [Request(prompt, 8, 1.0, seed, versions=versions) for seed in range(4)]
            answers = await asyncio.gather(*map(client.generate, requests))
        assert {answer.server for answer in answers} == set(policy.servers.urls), policy.servers.roster.lost
        return [Sample(0, "solver", prompt, answer.ids, n - 1.5, answer.logprobs) for n, answer in enumerate(answers)]

    samples = asyncio.run(sample())
    gap = policies.take_turn(policy).train(samples, step)["logprob_gap"]
    assert gap is not None
    return gap
