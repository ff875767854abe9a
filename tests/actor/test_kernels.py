"""Which kernels a rank takes."""

import pytest
import torch

from megatron_alive.actor.settings import actor_settings
from megatron_alive.base.errors import UserError
from tests.support.ranks import GPUS, actor_config, layout, ranks

pytestmark = [pytest.mark.slow, pytest.mark.gpu_path, pytest.mark.filterwarnings("ignore")]

FLEX = "actor.dispatcher=flex", *layout(expert=2, data=2)


@pytest.mark.skipif(GPUS, reason="needs a machine without a GPU")
@pytest.mark.parametrize(
    ("setting", "cause"),
    [("actor.kernels=transformer_engine", "there is no GPU"), ("optimizer.offload=true", "needs a GPU")],
)
def test_what_needs_a_gpu_is_refused_without_one(tiny, setting, cause):
    with pytest.raises(UserError, match=cause), ranks(actor_config(tiny("qwen3"), setting)):
        pass


LIBRARIES = "Transformer Engine's layers and grouped experts, Apex's fused gradient accumulation, FlashAttention 3"


@pytest.mark.parametrize(
    ("settings", "taken"),
    [
        ([], f"{LIBRARIES}, torch.compile"),
        (["actor.kernels=transformer_engine", "actor.compile=false"], LIBRARIES),
        (["actor.kernels=torch"], "torch's layers, torch.compile"),
        ([*FLEX, "model.dtype=bfloat16"], f"{LIBRARIES}, DeepEP, torch.compile"),
    ],
)
def test_a_gpu_with_every_library(tiny, settings, taken):
    with ranks(actor_config(tiny("qwen3_moe"), *settings), simulated_gpu=True) as actor:
        assert actor.ranks.info[0].kernels == f"{taken}, FusedAdam, on GPUs"


def test_a_gpu_without_them(monkeypatch):
    from megatron_alive.actor.kernels import HAVE_TE, choose_kernels

    def choose(*settings):
        return choose_kernels(actor_settings(actor_config("unused", *settings)), on_gpu=True)

    if HAVE_TE:
        pytest.skip("Transformer Engine is installed")
    for capability, is_grouped in [((8, 0), False), ((9, 0), True), ((12, 0), False)]:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda capability=capability: capability)
        assert choose().grouped_products == is_grouped
    assert str(choose()) == "torch's layers, torch.compile"
    with pytest.raises(UserError, match=r"it is not installed.*actor\.kernels=auto"):
        choose("actor.kernels=transformer_engine")
    with pytest.raises(UserError, match=r"needs GPUs, DeepEP.*actor\.dispatcher=alltoall"):
        choose(*FLEX)


def test_torchs_adam_takes_its_fused_step():
    from megatron_alive.actor.optimizer import _create_state

    weight = torch.ones(4, requires_grad=True)
    weight.grad, adam = torch.ones(4), torch.optim.AdamW([weight])
    _create_state(adam)
    with torch.profiler.profile() as recorded:
        adam.step()
    assert "aten::_fused_adamw_" in {event.name for event in recorded.events()}
