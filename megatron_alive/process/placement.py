"""Says which process of a run gets which GPUs of which node. Runs, serving, Slurm jobs and plans all ask here.

This machine is one node. A node has a slot for each of its GPUs, or without any, for each rank or server worker.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from megatron_alive.base.errors import UserError
from megatron_alive.config.schema import RolloutConfig
from megatron_alive.config.variants import RunModel
from megatron_alive.process.machine import Environment, process_environment, trainer_environment

Kind = Literal["trainer", "server", "collective"]  # The last is a smoke test's.
LOOPBACK = "127.0.0.1"
# The fraction of a GPU that servers take unless `rollout.memory_share` is set: in turns with the trainer, and alone.
COLOCATED_SERVER_MEMORY = 0.8
OWN_SERVER_MEMORY = 0.85
HOW_TO_SEPARATE = (
    "set rollout.colocate=false and divide the GPUs by parallel.data and rollout.servers. "
    "With --gpus N, `alive plan` and `alive launch` find a layout"
)


@dataclass(frozen=True)
class Sharing:
    """How the trainers and the servers share the devices, and how weights then travel."""

    on_gpu: bool
    transport: Literal["nccl", "files", "ipc"]
    server_memory: float  # the fraction of each of its GPUs that a server may take
    colocated: bool = False  # They take turns on the same GPUs, and so does any second model.
    overlapped: bool = False  # The servers generate during the update.


@dataclass(frozen=True)
class Process:
    """What one agent starts: a node's torchrun with its ranks, or a server with its workers."""

    model: str
    kind: Kind
    number: int  # among that model's processes of this kind
    node: int
    slots: range  # of that node, one for each rank or worker
    environment: Environment = field(default_factory=dict)  # known only on the node itself

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.number}"


@dataclass(frozen=True)
class Placement:
    sharing: Sharing
    processes: tuple[Process, ...]
    host: str = LOOPBACK  # the driver's address
    # On Slurm, where each node starts its own agents and gives them their environments:
    job: str | None = None  # names this attempt of the job
    ends_at: float | None = None  # the time limit

    @property
    def nodes(self) -> int:
        return 1 + max((process.node for process in self.processes), default=0)

    @property
    def slots_per_node(self) -> int:
        """Returns how many slots the fullest node uses."""
        return max((process.slots.stop for process in self.processes), default=0)

    @property
    def held_slots(self) -> int:
        """Returns how many slots a job holds. Slurm gives each of its nodes as many as the fullest uses."""
        return self.nodes * self.slots_per_node

    def of(self, model: str, kind: Kind) -> list[Process]:
        return [process for process in self.processes if (process.model, process.kind) == (model, kind)]

    def on_node(self, node: int) -> list[Process]:
        return [process for process in self.processes if process.node == node]

    def count(self, kind: Kind, node: int) -> int:
        """Returns how many ranks, or how many server workers, all the models have on a node."""
        return sum(len(process.slots) for process in self.on_node(node) if process.kind == kind)

    def with_environments(self, node: int, gpus: Sequence[str], network: Environment) -> list[Process]:
        """Returns a node's processes, each with its share of that node's `gpus` and cores. Call it on the node."""
        ranks, workers = self.count("trainer", node), self.count("server", node)
        processes = []
        for process in self.on_node(node):
            own_gpus = list(gpus[process.slots.start : process.slots.stop])
            # The servers and each model's ranks take turns at the cores, unless generation overlaps the update.
            at_once = len(process.slots) if process.kind == "trainer" else workers
            if self.sharing.overlapped:
                at_once = ranks + workers
            share = trainer_environment if process.kind == "trainer" else process_environment
            processes.append(replace(process, environment=share(own_gpus, at_once) | network))
        return processes


def place(models: Sequence[RunModel], rollout: RolloutConfig, slots: int, sharing: Sharing) -> Placement:
    """Gives a model's trainer the first slots of nodes that have so many, and its servers those that follow.

    Colocated processes all start from the first slot. Otherwise a second model takes what the first leaves of its last
    node if that is enough, and else nodes of its own.
    """
    processes = []
    free = 0  # the first free slot, counted through all the nodes
    for model in models:
        needed = model.ranks + model.servers * rollout.tensor
        free = 0 if sharing.colocated else _first_with_room(free, needed, slots)
        for number, done in enumerate(range(0, model.ranks, slots)):
            node, first = divmod(free + done, slots)
            ranks = min(slots, model.ranks - done)
            processes.append(Process(model.name, "trainer", number, node, range(first, first + ranks)))
        if not sharing.colocated:
            free += model.ranks
        for number in range(model.servers):
            free = _first_with_room(free, rollout.tensor, slots)
            node, first = divmod(free, slots)
            processes.append(Process(model.name, "server", number, node, range(first, first + rollout.tensor)))
            free += rollout.tensor
    return Placement(sharing, tuple(processes))


def _first_with_room(free: int, needed: int, slots: int) -> int:
    """Returns `free` if its node has so many slots left, and otherwise the first slot of an empty node."""
    left = -free % slots
    return free if needed <= left else free + left


def local_placement(models: Sequence[RunModel], rollout: RolloutConfig, gpus: Sequence[str]) -> Placement:
    """Places the models on this machine. If it has one GPU, they take turns on that."""
    sharing = decide_sharing(models, rollout, on_gpu=bool(gpus), has_one_gpu=len(gpus) == 1)
    placement = place(models, rollout, sys.maxsize, sharing)
    if gpus and placement.slots_per_node > len(gpus):
        ranks, workers = placement.count("trainer", 0), placement.count("server", 0)
        if not ranks:
            raise UserError(
                f"This machine has {len(gpus)} GPU(s), but rollout.servers × tensor is {workers}. "
                f"Lower {'rollout.tensor' if rollout.tensor > len(gpus) else 'those'}."
            )
        both = ", for both models" if len(models) > 1 else ""
        colocating = "" if sharing.colocated else ", set rollout.colocate=true"
        raise UserError(
            f"This machine has {len(gpus)} GPU(s), but the trainer needs {ranks} (parallel.tensor × pipeline × "
            f"data) and the servers {workers} (rollout.servers × tensor){both}. "
            f"Lower those{colocating}, or use `alive launch` on a cluster."
        )
    network = {"GLOO_SOCKET_IFNAME": "lo"}
    if not any(model.given_urls for model in models):  # Such servers may be on another machine.
        network["NCCL_SOCKET_IFNAME"] = "lo"
    return replace(placement, processes=tuple(placement.with_environments(0, gpus, network)))


def cluster_placement(models: Sequence[RunModel], rollout: RolloutConfig, slots: int, on_gpu: bool) -> Placement:
    """Places the models on as many of a cluster's nodes as they need. Raises if they do not suit such nodes."""
    placement = place(models, rollout, slots, decide_sharing(models, rollout, on_gpu))
    limit = f"the cluster's {'gpus_per_node' if on_gpu else 'processes_per_node'} is {slots}"
    problems = []
    ranks = max(model.ranks for model in models)
    if ranks > slots and ranks % slots:
        problems.append(f"The trainer's {ranks} processes do not fill whole nodes, as {limit}.")
    if rollout.tensor > slots and any(model.servers for model in models):
        problems.append(f"rollout.tensor is {rollout.tensor}, but a server stays on one node, and {limit}.")
    if placement.sharing.transport == "ipc" and not problems:  # Such a server reads its weights from a rank's memory.
        for model in models:
            trainers, servers = placement.of(model.name, "trainer"), placement.of(model.name, "server")
            if trainers and servers[-1].node > trainers[-1].node:
                raise UserError(
                    f"rollout.colocate is true, but the servers take more nodes than the trainer, as {limit} and a "
                    "server stays on one node. Use fewer servers, or another rollout.tensor."
                )
    if problems:
        raise UserError(*problems)
    return placement


def decide_sharing(
    models: Sequence[RunModel], rollout: RolloutConfig, on_gpu: bool, has_one_gpu: bool = False
) -> Sharing:
    """Raises if the settings cannot be met. Models that are only served share nothing, whatever the recipe says."""
    syncs_weights = any(model.ranks and (model.servers or model.given_urls) for model in models)
    starts_servers = any(model.servers for model in models)
    wants_files = rollout.transport == "files"
    if syncs_weights and (rollout.colocate or (has_one_gpu and starts_servers)):
        if rollout.colocate:
            cause, way_out = "rollout.colocate is true", HOW_TO_SEPARATE
        else:
            cause, way_out = "The trainer and the servers take turns on this machine's one GPU", "use more GPUs"
        if reasons := list(_reasons_against_turns(models, rollout, on_gpu)):
            raise UserError(*(f"{cause}, but {reason}, or {way_out}." for reason in reasons))
        server_memory = rollout.memory_share or COLOCATED_SERVER_MEMORY / len(models)
        return Sharing(on_gpu, "files" if wants_files else "ipc", server_memory, colocated=True)
    if syncs_weights and rollout.transport == "nccl" and not on_gpu:
        raise UserError("rollout.transport is nccl, but there is no GPU. Use auto or files.")
    return Sharing(
        on_gpu,
        "files" if wants_files or not on_gpu else "nccl",
        rollout.memory_share or OWN_SERVER_MEMORY,
        overlapped=syncs_weights and rollout.max_staleness > 0,
    )


def _reasons_against_turns(models: Sequence[RunModel], rollout: RolloutConfig, on_gpu: bool) -> Iterator[str]:
    ranks = max(model.ranks for model in models)
    workers = max(model.servers for model in models) * rollout.tensor
    if rollout.max_staleness:
        yield "rollout.max_staleness needs the servers to generate during the update. Set it to 0"
    if any(model.given_urls for model in models):
        yield "a run can only take turns with servers that it starts. Clear rollout.urls and constructor.urls"
    if rollout.transport == "nccl":
        yield "rollout.transport is nccl, which cannot join two processes on one GPU. Use auto"
    if on_gpu and workers > ranks:
        yield (
            f"the servers take {workers} GPUs (servers × rollout.tensor), and the trainer only {ranks} "
            "(parallel.tensor × pipeline × data). Raise parallel.data, or use fewer servers"
        )
    if on_gpu and (rollout.memory_share or 0) * len(models) > 1:
        yield "both models' servers are then awake at once. Set rollout.memory_share below 0.5"
