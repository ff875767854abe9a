"""Real ranks and a real server that take turns. What sleeps or is offloaded is NaN, so a wrong order cannot pass."""

import asyncio

import httpx
import pytest

from megatron_alive import load_config
from megatron_alive.base.key import authorization
from megatron_alive.config.variants import resolve
from megatron_alive.driver.inputs import ModelInputs
from megatron_alive.models.architecture import read_architecture
from megatron_alive.rollout.api import Calls, ServerApi
from tests.rollout.test_server import HAS_VLLM
from tests.support.ranks import GPUS, fork_the_drivers_ranks, layout
from tools.bench.ours import started
from tools.bench.publish import gap_then_update

pytestmark = [
    pytest.mark.slow,
    pytest.mark.gpu_path,
    pytest.mark.gpu_server,
    pytest.mark.skipif(not HAS_VLLM, reason="needs vLLM"),
]

TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def policies(tiny, forked_servers):
    """The buckets are so small that a layer takes several. Without GPUs, the server has two workers."""
    model, ranks = tiny("qwen3_moe", moe_intermediate_size=64), 1 if GPUS == 1 else 2
    settings = ["rollout.colocate=true", "rollout.bucket_mb=0.05", "rollout.cpu_cache_gb=1", f"rollout.tensor={ranks}"]
    config = load_config(
        f"model.path={model}", "model.dtype=float32", "optimizer.lr=1e-2", *settings, *layout(pipeline=ranks)
    )
    with pytest.MonkeyPatch.context() as monkeypatch:
        fork_the_drivers_ranks(monkeypatch)
        inputs = ModelInputs(resolve(config).models[0], model, read_architecture(model), context=256)
        with started(config, inputs) as policies:
            yield policies


def failures(urls, call):
    calls = Calls(urls, 60)
    calls.on_each(call)
    return list(calls.failures.values())


def test_each_worker_gets_each_update_from_a_ranks_memory_and_nothing_from_the_disk(policies):
    destination = policies.main.servers.destination()
    before = destination.folder.stat().st_mtime_ns
    for step in (0, 1, 2):
        asyncio.run(policies.publish(step))
        assert gap_then_update(policies, step + 1) < TOLERANCE
        assert httpx.get(f"{destination.urls[0]}/is_sleeping", headers=authorization()).json()["is_sleeping"]
    assert destination.transport == "ipc" and destination.folder.stat().st_mtime_ns == before


@pytest.mark.skipif(GPUS > 0, reason="on a GPU these would crash the server")
def test_a_server_that_wakes_without_weights_has_none_and_one_that_sleeps_takes_none(policies):
    policy, servers = policies.main, policies.main.servers
    asyncio.run(policies.publish(7))
    policies.take_turn(policy)
    (reason,) = failures(servers.urls, ServerApi.wake_cache)
    assert '"status":"sleeping"' in reason
    (reason,) = failures(servers.urls, ServerApi.wake_weights)
    assert '"status":"awake"' in reason
    body = {"prompt": [1, 2, 3], "max_tokens": 1, "logprobs": 0, "temperature": 0}
    reply = httpx.post(f"{servers.urls[0]}/v1/completions", json=body, headers=authorization(), timeout=60)
    assert reply.is_error and "nan" in reply.text.lower()

    assert not failures(servers.urls, lambda server: server.sleep(keep_weights=False))
    (refusal,) = policy.actor.ranks.publish(servers.destination(), "too early").values()
    assert "asleep" in refusal
