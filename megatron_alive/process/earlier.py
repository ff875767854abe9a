"""Says which process of a run gets which GPUs, on this machine or on the nodes of a Slurm job."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from megatron_alive.base.errors import UserError
from megatron_alive.config.run_models import POLICY, RunModel, run_models, served_model
from megatron_alive.config.schema import Config
from megatron_alive.process.machine import Environment, process_environment, trainer_environment
from megatron_alive.process.sharing import Sharing, decide_sharing, serving_alone

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class ModelProcesses:
    """What to add to the environment of each process of one model."""

    trainers: list[Environment]  # one for each node's torchrun
    servers: list[Environment]


@dataclass(frozen=True)
class Placement:
    sharing: Sharing
    models: dict[str, ModelProcesses]  # by the model's name
    host: str = LOOPBACK  # the driver's address
    # On Slurm, where each node starts its own agents and gives them their environments:
    job: str | None = None  # names this attempt of the job
    ends_at: float | None = None  # the time limit


@dataclass
class Node:
    """Which of a cluster node's GPUs, counted from 0, each process takes."""

    trainer: list[int] = field(default_factory=list)
    servers: dict[int, list[int]] = field(default_factory=dict)  # by the server's number
    model: str = POLICY  # whose processes they are
    number: int = field(default=0, compare=False)  # among that model's nodes


def local_placement(config: Config, gpus: list[str]) -> Placement:
    """Gives the actor the first GPUs and the servers the next, unless they share.

    A second model's come after, unless all take turns on the same.
    """
    models = run_models(config)
    tensor = config.rollout.tensor
    ranks = sum(model.ranks for model in models)
    workers = sum(model.servers for model in models) * tensor
    sharing = decide_sharing(config, on_gpu=bool(gpus), has_one_gpu_for_both=len(gpus) == 1 and workers > 0)

    network = {"GLOO_SOCKET_IFNAME": "lo"}
    if not (config.rollout.urls or config.constructor.urls):  # Such servers may be on another machine.
        network["NCCL_SOCKET_IFNAME"] = "lo"
    # Ranks and servers take turns at the cores, unless generation overlaps the update.
    ranks_at_once, workers_at_once = config.parallel.processes, workers
    if config.rollout.max_staleness:
        ranks_at_once = workers_at_once = ranks + workers

    placed = {}
    gpus_needed = 0
    for model in models:
        first_rank = 0 if len(gpus) == 1 or sharing.colocated else gpus_needed
        first_worker = first_rank if sharing.shared_gpus else first_rank + model.ranks
        gpus_needed = max(gpus_needed, first_rank + model.ranks, first_worker + model.servers * tensor)
        trainer = trainer_environment(gpus[first_rank : first_rank + model.ranks], ranks_at_once) | network
        servers = _server_environments(gpus[first_worker:], model.servers, tensor, workers_at_once, network)
        placed[model.name] = ModelProcesses([trainer] if model.trains else [], servers)
    if gpus and gpus_needed > len(gpus):
        both = ", for both models" if len(models) > 1 else ""
        colocating = "" if sharing.colocated else ", set rollout.colocate=true"
        raise UserError(
            f"This machine has {len(gpus)} GPU(s), but the trainer needs {ranks} (parallel.tensor × pipeline × "
            f"data) and the servers {workers} (rollout.servers × tensor){both}. "
            f"Lower those{colocating}, or use `alive launch` on a cluster."
        )
    return Placement(sharing, placed)


def serving_placement(config: Config, gpus: list[str], models: Sequence[RunModel] = ()) -> Placement:
    """Places servers without an actor on this machine: those of `models`, or else of `model.path`."""
    models = models or [served_model(config)]
    tensor = config.rollout.tensor
    workers = sum(model.servers for model in models) * tensor
    if gpus and workers > len(gpus):
        raise UserError(f"This machine has {len(gpus)} GPU(s), but rollout.servers × tensor is {workers}.")
    placed, first = {}, 0
    for model in models:
        servers = _server_environments(gpus[first:], model.servers, tensor, workers, {"NCCL_SOCKET_IFNAME": "lo"})
        placed[model.name] = ModelProcesses([], servers)
        first += model.servers * tensor
    return Placement(serving_alone(config, on_gpu=bool(gpus)), placed)


def _server_environments(
    gpus: list[str], count: int, tensor: int, workers_at_once: int, network: Environment
) -> list[Environment]:
    own_gpus = [gpus[server * tensor : (server + 1) * tensor] for server in range(count)]
    return [process_environment(own, workers_at_once) | network for own in own_gpus]


def fill_nodes(model: RunModel, slots: int, sharing: Sharing) -> list[Node]:
    """Gives the actor the first nodes, of `slots` GPUs each, and the servers the GPUs that follow.

    A server never spans two nodes.
    """
    tensor = model.config.rollout.tensor
    trainer_nodes = math.ceil(model.ranks / slots)
    nodes = [Node(list(range(min(model.ranks, slots))), {}, model.name, number) for number in range(trainer_nodes)]
    first_free = 0 if sharing.shared_gpus else model.ranks
    for server in range(model.servers):
        number, first = divmod(first_free, slots)
        if first + tensor > slots:
            number += 1
            first = 0
        if number == len(nodes):
            nodes.append(Node(model=model.name, number=number))
        nodes[number].servers[server] = list(range(first, first + tensor))
        first_free = number * slots + first + tensor
    return nodes


def has_a_server_without_ranks(nodes: list[Node], sharing: Sharing) -> bool:
    """Tells whether a colocated server is on a node without a rank, from whose memory it would take its weights."""
    return sharing.transport == "ipc" and not all(node.trainer for node in nodes)


def share_machines(nodes: list[Node], sharing: Sharing) -> list[list[Node]]:
    """Returns what each machine of a job runs. It is one model's node, or if all take turns, a node of each model."""
    if not sharing.colocated:
        return [[node] for node in nodes]
    machines = 1 + max(node.number for node in nodes)
    return [[node for node in nodes if node.number == number] for number in range(machines)]


def job_placement(nodes: list[Node], sharing: Sharing, host: str, job: str, ends_at: float | None) -> Placement:
    """Describes a Slurm job's processes to its driver."""
    models: dict[str, ModelProcesses] = {}
    for node in nodes:
        processes = models.setdefault(node.model, ModelProcesses([], []))
        if node.trainer:
            processes.trainers.append({})
        processes.servers.extend({} for _ in node.servers)
    return Placement(sharing, models, host, job, ends_at)
