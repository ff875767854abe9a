"""The product's ranks, forked after one import instead of started by torchrun, which saves ten seconds each."""

import multiprocessing
import os
import tempfile
from contextlib import chdir, contextmanager
from multiprocessing import forkserver
from pathlib import Path

import pytest

from megatron_alive import load_config
from megatron_alive.actor.group import ActorGroup
from megatron_alive.checkpoint.architecture import read_architecture
from megatron_alive.launch.site import visible_gpus
from megatron_alive.report.samples import read_samples, sample_file
from megatron_alive.secret import run_key

GPUS = len(visible_gpus())
CONTEXT = multiprocessing.get_context("spawn" if GPUS else "forkserver")
CONTEXT.set_forkserver_preload(["tests.support.preloaded"])
# TF32 would round float32 products to ten bits.
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "NVIDIA_TF32_OVERRIDE": "0", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}


def layout(tensor=1, pipeline=1, expert=1, data=1):
    sizes = {"tensor": tensor, "pipeline": pipeline, "expert": expert, "data": data}
    return [f"parallel.{name}={size}" for name, size in sizes.items()]


def actor_config(model, *settings):
    return load_config(f"model.path={model}", "model.dtype=float32", "run.replay=unused", *settings)


def _rank(environment, address):
    os.environ.update(environment)
    from megatron_alive.actor.__main__ import main

    main(*address)
    os._exit(0)


@contextmanager
def ranks(config):
    world, folder = config.parallel.processes, Path(config.model.path)
    if 0 < GPUS < world:
        pytest.skip(f"needs {world} GPUs")
    actors = ActorGroup(config, read_architecture(folder), "127.0.0.1")
    shared = ENVIRONMENT | {"ALIVE_KEY": run_key(), "WORLD_SIZE": str(world)}
    processes = [
        CONTEXT.Process(target=_rank, args=(shared | {"RANK": str(n), "LOCAL_RANK": str(n)}, actors.address))
        for n in range(world)
    ]

    def check():
        assert all(process.is_alive() for process in processes)

    if not GPUS:
        with chdir(Path(__file__).parents[2]):  # or it would not find its module to preload
            forkserver.ensure_running()
    for process in processes:
        process.start()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            actors.connect(check, check)
            actors.start(folder, Path(scratch) / "ranks")
            yield actors
    finally:
        actors.close()
        for process in processes:
            process.kill()
            process.join()


def train_steps(actors, recording, steps):
    return [actors.train(read_samples(sample_file(recording, step), 2**31), step) for step in steps]


def export(actors, folder):
    folder.mkdir()
    actors.call("export", folder)
    return folder
