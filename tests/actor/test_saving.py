"""What a save and a resume cost each rank, and that Megatron's own loader reads what they write."""

import subprocess
import sys

import pytest
import torch

from megatron_alive.models.architecture import read_architecture
from megatron_alive.models.table import count_parameters
from tests.support import reference
from tests.support.memory import added_by_this
from tests.support.models import load_model
from tests.support.ranks import actor_config, export, layout, ranks, train_steps

pytestmark = pytest.mark.slow

# 51 million parameters, of which the two vocabularies are a third.
LARGER = {"hidden_size": 256, "vocab_size": 32000, "moe_intermediate_size": 512, "num_experts": 44}


@pytest.mark.parametrize(
    ("settings", "simulated_gpu"), [([], False), (["optimizer.offload=true"], True)], ids=["native", "offloaded"]
)
def test_each_rank_moves_only_its_share_and_adds_under_3_bytes_a_parameter(tiny, tmp_path, settings, simulated_gpu):
    model = tiny("qwen3_moe", dtype=torch.bfloat16, **LARGER)
    parameters, saved = count_parameters(read_architecture(model)), tmp_path / "saved"
    saved.mkdir()

    def started(*sizes):
        return ranks(actor_config(model, "model.dtype=bfloat16", *settings, *sizes), simulated_gpu)

    def resume(*sizes):
        with started(*sizes) as actor:
            with added_by_this(actor.pids) as added:
                actor.ranks.load(saved, 1)
            for rank, info in zip(added, actor.ranks.info, strict=True):
                held = info.allocated_bytes
                assert rank.peak < 3 * held["weights"] / 2
                yield rank.read / (held["weights"] + held["optimizer"])

    sizes = layout(data=4, expert=2)
    with started(*sizes) as actor:
        with added_by_this(actor.pids) as added:
            actor.ranks.save(saved, True)
        for rank, info in zip(added, actor.ranks.info, strict=True):
            assert rank.peak < 3 * info.allocated_bytes["weights"] / 2
            assert rank.written == pytest.approx(14 * parameters / 4, rel=0.05)
    assert max(resume(*sizes)) < 1.1
    # At another layout a rank reads whole chunks of which it needs a part.
    assert max(resume(*layout(tensor=2, pipeline=2, expert=2))) < 1.5


MEGATRONS_LOADER = """
import sys, torch
from megatron.core.dist_checkpointing import load_plain_tensors
from megatron_alive.actor.patches.cpu import adapt_megatron, torch_without_cuda
adapt_megatron(torch_without_cuda("cpu"))
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
torch.save(load_plain_tensors(sys.argv[1]), sys.argv[2])
"""


def test_megatrons_own_loader_finds_the_weights_and_adams_moments(tiny, tmp_path, monkeypatch):
    """After one update Adam's moments are (1 - beta) times the gradient and its square."""
    model, steps = tiny("qwen3_moe"), [reference.make_samples(0, documents=2)]
    with ranks(actor_config(model, "optimizer.lr=1e-3", *layout(tensor=2, data=3, expert=2))) as actor:
        train_steps(actor, reference.write_steps(tmp_path, steps), [1])
        (tmp_path / "saved").mkdir()
        actor.ranks.save(tmp_path / "saved", True)
        trained = load_model(export(actor, tmp_path / "hf"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    subprocess.run([sys.executable, "-c", MEGATRONS_LOADER, tmp_path / "saved", tmp_path / "plain.pt"], check=True)
    stored = torch.load(tmp_path / "plain.pt")
    plain, _ = reference.train(model, steps, "grpo", 0.2, 0.28, 1, 1e-3, 1e-8)
    for key, name in {
        "output_layer.weight": "lm_head.weight",
        "decoder.layers.self_attention.linear_proj.weight": "model.layers.1.self_attn.o_proj.weight",
        "decoder.layers.mlp.experts.experts.linear_fc1.weight": "model.layers.1.mlp.experts.gate_up_proj",
    }.items():
        weight, master, first, second = (
            stored[prefix + key][1] if "layers" in key else stored[prefix + key]
            for prefix in ("", "optimizer.state.param.", "optimizer.state.exp_avg.", "optimizer.state.exp_avg_sq.")
        )
        assert weight.equal(trained.get_parameter(name)) and master.equal(weight)
        gradient = plain.get_parameter(name).grad
        torch.testing.assert_close(first / 0.1, gradient, atol=1e-6, rtol=1e-4)
        torch.testing.assert_close((second / 0.001).sqrt(), gradient.abs(), atol=1e-6, rtol=1e-4)
