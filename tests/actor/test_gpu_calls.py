"""The trainer's calls that only a GPU can run, checked as far as the pinned packages import without one."""

from unittest.mock import create_autospec

import pytest
import torch

from megatron_alive.actor import attention
from megatron_alive.actor.packing import pack
from megatron_alive.checkpoint.architecture import read_architecture
from megatron_alive.config.schema import OptimizerConfig
from megatron_alive.errors import UserError
from tests.actor.test_packing import weighted
from tests.support.ranks import GPUS, actor_config, layout, ranks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def test_the_fused_attention_call_is_accepted_by_torch():
    """On the meta device torch checks the arguments and works out the shapes."""
    ((row,),) = pack(weighted([([1, 2], [3, 4]), ([1, 2], [5, 6])]), 100, 1, 1, 100)
    query, key = (torch.empty(4, heads, 64, dtype=torch.bfloat16, device="meta") for heads in (4, 2))
    tree = attention.Tree(row.positions, row.reach, torch.device("meta"))
    assert attention.attend_fused(query, key, key, tree).shape == query.shape


def test_transformer_engines_layers_are_asked_for_by_names_that_megatron_has(tiny, monkeypatch):
    from megatron.core.models.gpt import gpt_layer_specs
    from megatron.core.transformer import transformer_config as megatron_config
    from megatron.core.transformer.moe import moe_utils

    from megatron_alive.actor.model import Kernels, build_model, transformer_config

    name = "get_gpt_layer_with_transformer_engine_submodules"
    monkeypatch.setattr(gpt_layer_specs, name, create_autospec(getattr(gpt_layer_specs, name), side_effect=LookupError))
    # Megatron's config checks that these were imported.
    for name in [
        name
        for name in vars(moe_utils)
        if (name.startswith("fused_") and "permute" in name) or "sort_chunks_by_index" in name
    ]:
        monkeypatch.setattr(moe_utils, name, object())
    folder = tiny("qwen3_moe", num_hidden_layers=3)
    config = actor_config(folder, "model.dtype=bfloat16", "actor.recompute=true", *layout(2, 2, 4, 2))
    arguments = config, read_architecture(folder), Kernels(transformer_engine=True, apex=True)
    with pytest.raises(LookupError):  # and not the TypeError of a wrong call
        build_model(*arguments, torch.device("cpu"))
    built = transformer_config(*arguments)
    assert isinstance(built, megatron_config.TransformerConfig)
    assert built.moe_grouped_gemm and built.gradient_accumulation_fusion and built.moe_router_dtype == "fp32"


def test_megatron_accepts_the_settings_for_offloading():
    from megatron_alive.actor.optimizer import megatron_settings

    assert megatron_settings(OptimizerConfig(offload=True), torch.bfloat16).optimizer_cpu_offload


@pytest.mark.skipif(GPUS, reason="needs a machine without a GPU")
@pytest.mark.parametrize(
    ("setting", "cause"),
    [("actor.kernels=transformer_engine", "actor.kernels=auto"), ("optimizer.offload=true", "needs a GPU")],
)
def test_what_needs_a_gpu_is_refused_without_one(tiny, setting, cause):
    with pytest.raises(UserError, match=cause), ranks(actor_config(tiny("qwen3"), setting)):
        pass
