"""Publishing by NCCL: our binding, and vLLM's own engine in real servers, over a library that moves host memory."""

import asyncio

import pytest

from megatron_alive import load_config
from megatron_alive.config.variants import resolve
from megatron_alive.driver.inputs import ModelInputs
from megatron_alive.models.architecture import read_architecture
from tests.support.command import descendants
from tools.bench.nccl_on_cpu import started_with_nccl
from tools.bench.publish import gap_then_update

pytestmark = [pytest.mark.slow, pytest.mark.gpu_path, pytest.mark.usefixtures("forked_servers")]

# In float32 the engines differ by about 1e-6, and an update moves the log-probabilities by more than 0.1.
TOLERANCE = 1e-4


def started(model, *settings):
    sizes = "rollout.cpu_cache_gb=1", "rollout.bucket_mb=0.1", "rollout.timeout_seconds=120"
    config = load_config(f"model.path={model}", "model.dtype=float32", "optimizer.lr=1e-2", *sizes, *settings)
    inputs = ModelInputs(resolve(config).models[0], model, read_architecture(model), context=256)
    return started_with_nccl(config, inputs)


def test_two_servers_get_each_update_and_one_that_died_joins_again(tiny, capsys):
    with started(tiny("qwen3_moe"), "rollout.servers=2", "parallel.data=2", "parallel.expert=2") as policies:
        for step in (0, 1):
            asyncio.run(policies.publish(step))
            assert gap_then_update(policies, step + 1) < TOLERANCE
        descendants("serve")[0].kill()
        asyncio.run(policies.publish(2))
        assert capsys.readouterr().err.count("Restarting it") == 1 and len(policies.main.servers.urls) == 2
        assert gap_then_update(policies, 3) < TOLERANCE
        assert gap_then_update(policies, 4) > 100 * TOLERANCE  # without a publish


def test_each_worker_of_a_tensor_parallel_server_takes_its_part_of_mixtrals_experts(tiny):
    with started(tiny("mixtral", intermediate_size=128), "rollout.tensor=2") as policies:
        for step in (0, 1):
            asyncio.run(policies.publish(step))
            assert gap_then_update(policies, step + 1) < TOLERANCE
