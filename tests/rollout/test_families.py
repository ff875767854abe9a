"""A real server gets each family's weights, and then agrees with the actor. CI runs the one that differs most."""

import asyncio

import pytest

from megatron_alive import load_config
from megatron_alive.config.variants import resolve
from megatron_alive.driver.inputs import ModelInputs
from megatron_alive.models.architecture import read_architecture
from tests.support.models import FAMILIES
from tests.support.ranks import fork_the_drivers_ranks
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
