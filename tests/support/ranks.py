"""The product's ranks, forked after one import instead of started by torchrun, which saves ten seconds each."""

import multiprocessing
import os
import sys
import tempfile
from contextlib import chdir, contextmanager
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

import pytest

from megatron_alive import load_config
from megatron_alive.actor.control.group import RankGroup
from megatron_alive.actor.control.rpc import RankConnections
from megatron_alive.base.key import run_key
from megatron_alive.base.stop import Stop
from megatron_alive.config.variants import resolve
from megatron_alive.driver.actor import Actor
from megatron_alive.driver.memory import TrainerMemory
from megatron_alive.models.architecture import read_architecture
from megatron_alive.plan.run import trainer_setup
from megatron_alive.process.machine import visible_gpus
from megatron_alive.process.placement import decide_sharing
from megatron_alive.records.folder import RunFolder
from megatron_alive.records.samples import read_samples

GPUS = len(visible_gpus())
BRANCHES = "tests.support.branches.sitecustomize"
CONTEXT = multiprocessing.get_context("spawn" if GPUS else "forkserver")
CONTEXT.set_forkserver_preload([BRANCHES, "tests.support.preloaded", "tests.support.warm"])
# `make setup` puts its Python there. On the usual path Megatron would import it, and fail for want of its kernels.
TRANSFORMER_ENGINE = Path(sys.prefix) / "transformer-engine"
SIMULATED_GPU = forkserver.ForkServer()
SIMULATED_GPU.set_forkserver_preload([BRANCHES, "tests.support.gpu.preloaded", "tests.support.warm"])
# TF32 would round float32 products to ten bits.
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "NVIDIA_TF32_OVERRIDE": "0", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}


def layout(tensor=1, pipeline=1, expert=1, data=1):
    sizes = {"tensor": tensor, "pipeline": pipeline, "expert": expert, "data": data}
    return [f"parallel.{name}={size}" for name, size in sizes.items()]


def actor_config(model, *settings):
    return load_config(f"model.path={model}", "model.dtype=float32", "run.replay=unused", *settings)


def _rank(environment, address, prepare):
    os.environ.update(environment)
    from megatron_alive.actor.__main__ import main

    if prepare:
        prepare()
    main(*address)
    os._exit(0)


def _environment(rank, world):
    """With too few GPUs the ranks share them. NCCL allows that if it takes each for another host, and uses sockets."""
    environment = ENVIRONMENT | {"ALIVE_KEY": run_key(), "WORLD_SIZE": str(world), "RANK": str(rank)}
    if not GPUS:
        return environment | {"LOCAL_RANK": str(rank)}
    if world > GPUS:
        environment |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return environment | {"LOCAL_RANK": str(rank % GPUS), "PYTORCH_ALLOC_CONF": "expandable_segments:True"}


def start(processes, simulated_gpu):
    if GPUS:
        for process in processes:
            process.start()
        return
    server = SIMULATED_GPU if simulated_gpu else forkserver
    with chdir(Path(__file__).parents[2]):  # or it would not find its module to preload
        server.ensure_running()
    with patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process):
        for process in processes:
            process.start()


@contextmanager
def loaded_ranks(settings, folder, simulated_gpu=False, prepare=None):
    """On the machine's GPUs if it has any, and otherwise on the CPU, as it is or as a `simulated_gpu`.

    Each rank first calls `prepare`.
    """
    if simulated_gpu and (GPUS or not TRANSFORMER_ENGINE.exists()):
        pytest.skip("the simulated GPU is for a machine without one, after `make setup`")
    world = settings.parallel.processes
    connections = RankConnections("127.0.0.1", world, 600, Stop())
    environments = [_environment(rank, world) for rank in range(world)]
    processes = [CONTEXT.Process(target=_rank, args=(own, connections.address, prepare)) for own in environments]

    def check():
        assert all(process.is_alive() for process in processes)

    start(processes, simulated_gpu)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            connections.accept_all(check, check)
            group = RankGroup(connections, settings, read_architecture(folder), folder, Path(scratch, "ranks"))
            group.pids = [process.pid for process in processes]
            yield group
    finally:
        connections.close()
        for process in processes:
            process.join(2)  # One that leaves by itself writes down its coverage.
            process.kill()
            process.join()


@contextmanager
def ranks(config, simulated_gpu=False, prepare=None):
    """Gives an actor with such ranks."""
    folder = Path(config.model.path)
    setup = trainer_setup(config, read_architecture(folder))
    with loaded_ranks(setup.actor, folder, simulated_gpu, prepare) as group, tempfile.TemporaryDirectory() as scratch:
        actor = Actor(group, config.objective, config.optimizer, config.run.steps)
        actor.pids = group.pids
        sharing = decide_sharing(resolve(config).models, config.rollout, on_gpu=True)
        actor.memory = TrainerMemory(group, setup, config.model.path, sharing, RunFolder(scratch))
        if actor.memory.is_automatic:
            actor.memory.fit()
        yield actor


def fork_the_drivers_ranks(monkeypatch, on_simulated_gpu=lambda: False, prepare=None):
    """Has `alive train` use such ranks, in place of torchrun's."""

    @contextmanager
    def running_ranks(settings, inputs, *_):
        with loaded_ranks(settings, inputs.folder, on_simulated_gpu(), prepare) as group:
            yield group

    monkeypatch.setattr("megatron_alive.driver.processes.running_ranks", running_ranks)


def train_steps(actor, recording, steps):
    return [actor.train(read_samples(RunFolder(recording).samples_file(step), 2**31), step) for step in steps]


def export(actor, folder):
    folder.mkdir()
    actor.ranks.export(folder)
    return folder
