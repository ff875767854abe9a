"""A rank that leaves its GPU to the servers and comes back. On the simulated GPU its memory is really freed."""

import math

import numpy as np
import pytest
import torch

from megatron_alive.actor.colocation.offloading import Offloading
from megatron_alive.actor.messages import Recomputation
from megatron_alive.objective.samples import Sample
from megatron_alive.rollout.request import Destination
from tests.support import reference
from tests.support.gpu.memory import list_live_tensors
from tests.support.models import assert_same_bits, stored_tensors
from tests.support.ranks import GPUS, actor_config, export, layout, ranks, train_steps

pytestmark = pytest.mark.gpu_path


@pytest.mark.slow
@pytest.mark.parity
@pytest.mark.parametrize(
    ("dtype", "settings", "simulated_gpu"),
    [
        ("float32", [], False),
        ("bfloat16", [], not GPUS),
        ("bfloat16", ["optimizer.offload=true"], not GPUS),
        ("bfloat16", ["lora.rank=4"], not GPUS),
    ],
)
def test_taking_turns_changes_no_bit_of_a_save_or_of_later_steps(tiny, tmp_path, dtype, settings, simulated_gpu):
    steps = reference.write_steps(tmp_path, [reference.make_samples(seed, documents=2) for seed in range(4)])
    sizes = layout(data=2, expert=2)
    model = tiny("qwen3_moe", dtype=getattr(torch, dtype))
    config = actor_config(
        model, f"model.dtype={dtype}", "optimizer.lr=1e-2", "actor.freeze_router=true", *sizes, *settings
    )

    def train(name, takes_turns):
        with ranks(config, simulated_gpu) as actor:
            for step, servers_share in enumerate((0.99, 0.5, 0.99), start=1):
                actor.ranks.reload()
                train_steps(actor, steps, [step])
                if takes_turns:
                    actor.ranks.offload(keep_weights=True)
                    assert actor.ranks.make_room(servers_share) == (step == 2 and (simulated_gpu or GPUS > 0))
            if takes_turns:  # The save is made from the host, and then takes the place of a later state.
                (tmp_path / "saved").mkdir()
                updates = actor.ranks.save(tmp_path / "saved", True)
                actor.ranks.reload()
                train_steps(actor, steps, [1])
                actor.ranks.load(tmp_path / "saved", updates)
            train_steps(actor, steps, [4])
            return export(actor, tmp_path / name)

    assert_same_bits(train("plain", False), train("turns", True))


# Such as the rotary frequencies, the order of the experts, and the optimizer's counters.
CONSTANT_BYTES = 128


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        ["actor.kernels=torch", *layout(tensor=2, expert=2)],
        ["actor.kernels=torch", "actor.recompute=true", *layout(pipeline=2)],
        ["actor.kernels=transformer_engine", *layout(tensor=2, expert=2)],
        ["actor.dispatcher=flex", "actor.recompute=true", *layout(data=2, expert=2)],
    ],
    ids=["torch", "torch-pipeline", "transformer-engine", "deep-ep"],
)
def test_an_offloaded_rank_keeps_only_its_weights_and_its_bucket(tiny, tmp_path, settings):
    rng = np.random.default_rng(0)
    samples = []
    for advantage in (-1.0, 1.0, -1.0, 1.0):
        prompt, response = rng.integers(200, size=(2, 60), dtype=np.int32)
        routes = rng.random((119, 2, 8)).argsort()[..., :2].astype(np.uint8)
        samples.append(Sample(0, "solver", prompt, response, advantage, routes=routes))
    model = tiny("qwen3_moe", dtype=torch.bfloat16)
    config = actor_config(model, "model.dtype=bfloat16", "actor.replay_routing=sampler", *settings)
    no_servers = Destination((), 0, "ipc", 2**16, tmp_path, 60, are_waking=True)
    with ranks(config, simulated_gpu=True, prepare=list_live_tensors) as actor:
        # The second share would not fit, but by then the ranks have seen that these servers take nothing.
        for step, servers_share in enumerate((0.5, 0.99), start=1):
            actor.ranks.reload()
            actor.train(samples, step)
            actor.ranks.offload(keep_weights=True)
            actor.ranks.publish(no_servers, str(step))
            assert actor.ranks.make_room(servers_share)
            actor.ranks.measure_servers()
        for tensors in actor.ranks._connections.call("live_tensors"):
            assert tensors and not [(size, shape) for size, shape in tensors if size > CONSTANT_BYTES]


@pytest.mark.slow
def test_on_a_cpu_what_is_offloaded_is_poisoned(tiny, tmp_path):
    steps = reference.write_steps(tmp_path, [reference.make_samples(0, documents=2)])
    with ranks(actor_config(tiny("qwen3"))) as actor:
        actor.ranks.set_recomputation([Recomputation(0, logits=False)])  # Neither this nor measuring may ask CUDA.
        actor.ranks.make_room(0.1)
        actor.ranks.measure_servers()
        assert all(tensor.isnan().all() for tensor in stored_tensors(export(actor, tmp_path / "away")).values())
        actor.ranks.offload(keep_weights=True)
        assert_same_bits(tiny("qwen3"), export(actor, tmp_path / "back"))
        train_steps(actor, steps, [1])  # with the optimizer still away
        assert all(tensor.isnan().all() for tensor in stored_tensors(export(actor, tmp_path / "stepped")).values())


def test_views_of_offloaded_memory_are_read_from_the_host_and_come_back():
    buffer, gradients, moments = torch.arange(12.0), torch.ones(12), torch.arange(5, dtype=torch.bfloat16)
    weight, master = buffer[2:8].view(2, 3), buffer[4:]
    offloading = Offloading([weight], [gradients], [master, moments], on_gpu=False)
    assert offloading.weights.nbytes == 48
    offloading.offload(keep_weights=False)
    assert all(math.isnan(value) for tensor in (buffer, gradients, moments) for value in tensor.tolist())
    assert offloading.readable(weight).tolist() == [[2, 3, 4], [5, 6, 7]]
    assert offloading.readable(moments[3:]).tolist() == [3, 4]
    offloading.reload()
    assert offloading.readable(weight) is weight and master.tolist() == list(range(4, 12))
