"""Decides whether the actor and the servers share GPUs, whether they take turns, and how weights then travel."""

from dataclasses import dataclass
from typing import Literal

from megatron_alive.base.errors import UserError
from megatron_alive.config.run_models import run_models
from megatron_alive.config.schema import Config

# The fraction of a GPU that servers take unless `rollout.memory_share` is set: beside the actor, in turns with it,
# and alone.
SHARED_SERVER_MEMORY = 0.3
COLOCATED_SERVER_MEMORY = 0.8
OWN_SERVER_MEMORY = 0.85


@dataclass(frozen=True)
class Sharing:
    on_gpu: bool
    shared_gpus: bool  # the servers are on the actor's GPUs
    transport: Literal["nccl", "files", "ipc"]  # how weights reach the servers
    server_memory: float  # the fraction of each of its GPUs that a server may take
    colocated: bool = False  # They share by taking turns, and so does any second model.


def decide_sharing(config: Config, on_gpu: bool, has_one_gpu_for_both: bool = False) -> Sharing:
    """Decides for every way of running and planning, so that they all agree. Raises if the settings cannot be met."""
    rollout = config.rollout
    if rollout.colocate and config.generates:
        return _colocated(config, on_gpu)
    shared_gpus = has_one_gpu_for_both
    default_memory = SHARED_SERVER_MEMORY if shared_gpus else OWN_SERVER_MEMORY
    server_memory = rollout.memory_share or default_memory
    if on_gpu and not shared_gpus:
        return Sharing(on_gpu, shared_gpus, "files" if rollout.transport == "files" else "nccl", server_memory)
    if rollout.transport == "nccl" and config.generates:
        reason = "it cannot join two processes on one GPU" if on_gpu else "there is no GPU"
        raise UserError(f"rollout.transport is nccl, but {reason}. Use auto or files.")
    return Sharing(on_gpu, shared_gpus, "files", server_memory)


def _colocated(config: Config, on_gpu: bool) -> Sharing:
    if problems := colocation_problems(config, on_gpu):
        raise UserError(*problems)
    rollout = config.rollout
    server_memory = rollout.memory_share or COLOCATED_SERVER_MEMORY / len(run_models(config))
    return Sharing(on_gpu, True, "files" if rollout.transport == "files" else "ipc", server_memory, colocated=True)


def colocation_problems(config: Config, on_gpu: bool) -> list[str]:
    """Returns the reasons for which this run's trainer and servers cannot take turns."""
    rollout, models = config.rollout, run_models(config)
    ranks = config.parallel.processes
    workers = max(model.servers for model in models) * rollout.tensor
    reasons = []
    if rollout.max_staleness:
        reasons.append("rollout.max_staleness needs the servers to generate during the update. Set it to 0")
    if any(model.given_urls for model in models):
        reasons.append("a run can only take turns with servers that it starts. Clear rollout.urls and constructor.urls")
    if rollout.transport == "nccl":
        reasons.append("rollout.transport is nccl, which cannot join two processes on one GPU. Use auto")
    if on_gpu and workers > ranks:
        reasons.append(
            f"the servers take {workers} GPUs (servers × rollout.tensor), and the trainer only {ranks} "
            "(parallel.tensor × pipeline × data). Raise parallel.data, or use fewer servers"
        )
    if on_gpu and (rollout.memory_share or 0) * len(models) > 1:
        reasons.append("both models' servers are then awake at once. Set rollout.memory_share below 0.5")
    return [f"rollout.colocate is true, but {reason}, or set rollout.colocate=false." for reason in reasons]


def serving_alone(config: Config, on_gpu: bool) -> Sharing:
    """Decides for servers without an actor. A training recipe may be among the settings, but nothing shares here."""
    return decide_sharing(config.changed("rollout", colocate=False, transport="auto"), on_gpu)
