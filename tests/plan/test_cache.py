"""The servers' cache, against the sizes that vLLM works out, and what it does to a plan."""

import math
from dataclasses import replace

import pytest
import torch

from megatron_alive import load_config
from megatron_alive.plan import roofline
from megatron_alive.plan.cache import cache_layout
from megatron_alive.plan.run import planned_run
from megatron_alive.plan.shipped_models import SHIPPED_MODELS
from tests.support.configs import MODELS

HYBRID, WINDOWED = "Qwen/Qwen3.5-35B-A3B-Base", "openai/gpt-oss-20b"


@pytest.mark.slow
@pytest.mark.parametrize("tensor", [1, 2, 4, 8])
def test_a_block_is_the_smallest_that_holds_vllms_state_in_whole_chunks(tensor):
    from vllm.model_executor.layers.mamba.mamba_utils import MambaStateShapeCalculator
    from vllm.v1.attention.backends.gdn_attn import FLASHINFER_GDN_CHECKPOINT_ALIGNMENT as CHUNK
    from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec

    def page(tokens):
        heads = max(1, 2 // tensor)
        return AttentionSpec(block_size=tokens, num_kv_heads=heads, head_size=256, dtype=torch.bfloat16).page_size_bytes

    shapes = MambaStateShapeCalculator.gated_delta_net_state_shape(tensor, 16, 32, 128, 128, 4)
    state = MambaSpec(block_size=-1, shapes=shapes, dtypes=(torch.bfloat16, torch.float32)).page_size_bytes
    layout = cache_layout(SHIPPED_MODELS[HYBRID], tensor, 2)
    block = layout.block_tokens
    assert block % CHUNK == 0 and page(block - CHUNK) < state <= page(block)
    # Ten layers hold every token, and thirty hold two states.
    assert layout.held(3000) == (10 * math.ceil(3000 / block) + 30 * 2) * page(block)


def test_a_window_holds_and_reads_only_its_keys_but_a_prompt_needs_room_for_all():
    layout, token = cache_layout(SHIPPED_MODELS[WINDOWED], 1, 2), 2 * 8 * 64 * 2
    assert layout.held(4096) == 12 * (4096 + 128 + 16) * token
    assert layout.moved(4096) == 12 * (4096 + 128) * token
    assert layout.held_as_prompt(4096) == 24 * 4096 * token


@pytest.mark.parametrize(
    ("routing", "computed"), [("false", [1000, 1088, 1500]), ("sampler", [16 * 1000, 1088, 1088 + 16 * 412])]
)
def test_a_query_is_computed_once_but_with_the_samplers_routes_only_its_whole_blocks(routing, computed):
    config = load_config("qwen3.5-35b-a3b-base", "rollout.tensor=2", f"actor.replay_routing={routing}")
    run = planned_run(config, SHIPPED_MODELS[HYBRID])
    tasks = [replace(run.workload.step.solutions, prefixes=1, outputs=16, prefix_tokens=n) for n in (1000, 1088, 1500)]
    assert [roofline.computed_prompt_tokens(run, task) for task in tasks] == computed


def test_a_server_with_delta_nets_needs_a_block_for_each_request(plan):
    settings = "qwen3.5-35b-a3b-base", "rollout.memory_share=0.27"  # That leaves 2.3 GB, and a block has 5.9 MB.
    assert "lower rollout.max_requests" in plan(*settings, model=MODELS[HYBRID][0])
    assert plan(*settings, "rollout.max_requests=256", "--json", model=MODELS[HYBRID][0])["fits"]
