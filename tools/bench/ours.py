"""This project's side of a measure, started as `alive train` starts it."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_alive import Config, load_config
from megatron_alive.actor.patches.cpu import skip_gpu_imports
from megatron_alive.actor.settings import actor_settings
from megatron_alive.base.stop import Stop
from megatron_alive.config.variants import resolve
from megatron_alive.driver.actor import Actor
from megatron_alive.driver.inputs import ModelInputs
from megatron_alive.driver.policies import Policies
from megatron_alive.driver.processes import running_policies
from megatron_alive.models.architecture import read_architecture
from megatron_alive.plan.recomputation import planned_recomputation
from megatron_alive.plan.run import planned_run
from megatron_alive.process.machine import visible_gpus
from megatron_alive.process.placement import decide_sharing, local_placement
from megatron_alive.records.folder import RunFolder
from megatron_alive.rollout.command import server_spec
from tools.bench.machine import ON_GPU, PRECISION

if TYPE_CHECKING:
    from megatron_alive.actor.worker import Worker


def configured(*settings: str) -> Config:
    # The workloads review every solution, as the paper does, and our peers average each sequence.
    method = "paper", "objective.averaging=sequence"
    return load_config(*settings, *method, f"model.dtype={PRECISION}", "checkpoint.every=0")


def trainer_config(model: Path, *settings: str) -> Config:
    return configured(f"model.path={model}", "run.replay=unused", *settings)


@contextmanager
def started(config: Config, inputs: ModelInputs) -> Iterator[Policies]:
    placement = local_placement([inputs.model], config.rollout, visible_gpus())
    with (
        tempfile.TemporaryDirectory() as run,
        running_policies(config, [inputs], placement, RunFolder(run), Stop()) as policies,
    ):
        yield policies


@contextmanager
def trainer(model: Path, *settings: str) -> Iterator[Actor]:
    config = trainer_config(model, *settings)
    with started(config, ModelInputs(resolve(config).models[0], model, read_architecture(model))) as policies:
        yield policies.take_turn(policies.main)


def server_environment(config: Config, model: Path) -> dict[str, str]:
    """Gives a peer's own vLLM the kernels, the plugin and the settings that our servers have."""
    sharing = decide_sharing(resolve(config).models, config.rollout, ON_GPU, has_one_gpu=True)
    return server_spec(config, sharing, model, 0, True).environment | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def worker_here(config: Config, model: Path, scratch: Path) -> "Worker":
    """Starts the only rank in this process, where it can be watched."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
    skip_gpu_imports()
    from megatron_alive.actor.worker import Worker

    worker = Worker(threading.Event())
    worker.start(actor_settings(config), model, scratch / "rendezvous")
    worker.set_recomputation(planned_recomputation(planned_run(config, read_architecture(model))))
    return worker
