"""A real server gets each family's weights, and then agrees with the actor. CI runs those that differ most."""

import asyncio

import numpy as np
import pytest

from megatron_alive import load_config
from megatron_alive.config.variants import resolve
from megatron_alive.driver.inputs import ModelInputs
from megatron_alive.models.architecture import read_architecture
from megatron_alive.objective.samples import Sample
from megatron_alive.rollout.client import Client
from megatron_alive.rollout.request import Request
from tests.support.models import FAMILIES
from tests.support.ranks import fork_the_drivers_ranks
from tools.bench.nccl_on_cpu import started_with_nccl
from tools.bench.ours import started
from tools.bench.publish import gap_then_update

TOLERANCE = 1e-4
# vLLM's kernel for latent attention on a CPU takes only the real sizes.
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
# vLLM would give the latents' norms this too, and the actor does not.
LARGE_EPSILON = 1e-2
CASES = [("glm4_moe_lite", 4), *(pytest.param(family, 0, marks=pytest.mark.extended) for family in FAMILIES)]


@pytest.mark.slow
@pytest.mark.usefixtures("forked_servers")
@pytest.mark.parametrize(("family", "lora_rank"), CASES)
def test_the_server_has_the_actors_logprobs_after_each_sync(tiny, monkeypatch, family, lora_rank):
    model = tiny(family, **LATENT, rms_norm_eps=LARGE_EPSILON) if "kv_lora_rank" in FAMILIES[family] else tiny(family)
    settings = "model.dtype=float32", "rollout.cpu_cache_gb=1", "optimizer.lr=1e-2", f"lora.rank={lora_rank}"
    config = load_config(f"model.path={model}", *settings)
    fork_the_drivers_ranks(monkeypatch)
    inputs = ModelInputs(resolve(config).models[0], model, read_architecture(model), context=256)
    with started(config, inputs) as policies:
        for step in (0, 1):
            asyncio.run(policies.publish(step))
            assert gap_then_update(policies, step + 1) < TOLERANCE
        assert gap_then_update(policies, 3) > 100 * TOLERANCE  # without a sync


# The transport, and the server's TP. A colocated server also sleeps and wakes.
MIXED_LAYERS = [
    ("qwen3_5_moe", "ipc", 1),
    *(
        pytest.param(*case, marks=pytest.mark.extended)
        for case in [
            ("qwen3_5_moe_text", "nccl", 2), ("qwen3_next", "files", 2), ("qwen3_5", "files", 1),
            ("gpt_oss", "ipc", 1), ("gpt_oss", "nccl", 2), ("mistral", "files", 1),
        ]
    ),
]  # fmt: skip


@pytest.mark.slow
@pytest.mark.usefixtures("forked_servers")
@pytest.mark.parametrize(("family", "transport", "tensor"), MIXED_LAYERS)
def test_states_windows_and_routes_are_right_from_the_prefix_cache_which_each_sync_empties(
    tiny, monkeypatch, family, transport, tensor
):
    model = tiny(family, moe_intermediate_size=64) if "moe_intermediate_size" in FAMILIES[family] else tiny(family)
    architecture, prompt = read_architecture(model), np.arange(150, dtype=np.int32)
    has_routes = architecture.experts > 0
    settings = ["model.dtype=float32", "rollout.cpu_cache_gb=1", "optimizer.lr=1e-2", f"rollout.tensor={tensor}"]
    settings += [f"rollout.colocate={transport == 'ipc'}", *["actor.replay_routing=sampler"] * has_routes]
    config = load_config(f"model.path={model}", *settings)
    if transport != "nccl":
        fork_the_drivers_ranks(monkeypatch)

    async def publish_and_sample(policies, step):
        await policies.publish(step)
        first, *others = (Request(prompt, 50, 1.0, seed, wants_routes=has_routes) for seed in range(4))
        async with policies.main.servers.client(Client, 8) as client:
            return [await client.generate(first), *await asyncio.gather(*map(client.generate, others))]

    inputs = ModelInputs(resolve(config).models[0], model, architecture, context=256)
    with (started_with_nccl if transport == "nccl" else started)(config, inputs) as policies:
        assert policies.main.servers.destination().transport == transport
        for step in range(3):
            answers = asyncio.run(publish_and_sample(policies, step))
            assert [answer.cached_tokens > 0 for answer in answers] == [False, True, True, True]
            samples = [
                Sample(0, "solver", prompt, answer.ids, n - 1.5, answer.logprobs, routes=answer.routes)
                for n, answer in enumerate(answers)
            ]
            assert policies.take_turn(policies.main).train(samples, step + 1)["logprob_gap"] < TOLERANCE
        assert policies.take_turn(policies.main).train(samples, 4)["logprob_gap"] > 100 * TOLERANCE  # It has moved.


FORKED = [
    ("qwen3_5_moe", 1),
    *(pytest.param(*case, marks=pytest.mark.extended) for case in [("qwen3_next", 2), ("gpt_oss", 1), ("qwen3", 2)]),
]


@pytest.mark.slow
@pytest.mark.usefixtures("forked_servers")
@pytest.mark.parametrize(("family", "tensor"), FORKED)
def test_prompts_that_part_within_a_block_start_from_that_token_with_the_right_numbers(
    tiny, monkeypatch, family, tensor
):
    model = tiny(family, moe_intermediate_size=64) if "moe_intermediate_size" in FAMILIES[family] else tiny(family)
    settings = "model.dtype=float32", "rollout.cpu_cache_gb=1", "optimizer.lr=1e-2", f"rollout.tensor={tensor}"
    config = load_config(f"model.path={model}", *settings)
    fork_the_drivers_ranks(monkeypatch)
    query = np.arange(150, dtype=np.int32)
    branches = [np.concatenate([query[:length], query[:20] + 200]) for length in (141, 45)]
    prompts = [query, query, query, *branches]

    async def publish_and_sample(policies, step):
        await policies.publish(step)
        first, *others = (Request(prompt, 20, 1.0, seed) for seed, prompt in enumerate(prompts))
        async with policies.main.servers.client(Client, 8) as client:
            return [await client.generate(first), *await asyncio.gather(*map(client.generate, others))]

    inputs = ModelInputs(resolve(config).models[0], model, read_architecture(model), context=256)
    with started(config, inputs) as policies:
        for step in range(3):
            answers = asyncio.run(publish_and_sample(policies, step))
            if step:  # By now the server knows where these prompts part.
                early = 0 if family == "gpt_oss" else 45  # That fork lies far outside the first prompt's last window.
                assert [answer.cached_tokens for answer in answers] == [0, 149, 149, 141, early]
            samples = [
                Sample(0, "solver", prompt, answer.ids, n - 2.5, answer.logprobs)
                for n, (prompt, answer) in enumerate(zip(prompts, answers, strict=True))
            ]
            assert policies.take_turn(policies.main).train(samples, step + 1)["logprob_gap"] < TOLERANCE
