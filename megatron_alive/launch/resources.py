"""The cores and host memory of a job's nodes: what it needs, what it asks Slurm for, and what it really got."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass

import psutil

from megatron_alive.base.errors import RunError
from megatron_alive.launch.cluster import Cluster
from megatron_alive.launch.jobs import ask_cluster
from megatron_alive.launch.submission import Submission
from megatron_alive.plan.fit import SERVER_WORKER_HOST_BYTES

# A process that drives a GPU has threads for NCCL and for compiling. Servers have a front end, and the driver runs too.
CORES_PER_GPU = 4
CORES_PER_GPU_WITH_OFFLOADED_ADAM = 8
# The plan's host memory is an estimate. The job asks for more, and only far less is sure to be too little.
MEMORY_ASKED, MEMORY_FLOOR = 1.5, 0.5
# The plan leaves out what CUDA, NCCL and the compilers take on the host.
LIBRARY_BYTES_PER_GPU = 16 * 10**9
DRIVER_BYTES = 4 * 10**9  # with the agents and torchrun
MEGABYTE = 2**20  # Slurm's unit
UNCOUNTED_MEMORY = 1  # the megabytes of a node whose memory Slurm has not been told
SINFO_SECONDS = 30
REMEDY = (
    "Under sbatch in the cluster file, set `exclusive: true` and `mem: 0`, or raise cpus-per-task and mem. If the job "
    "has those already, add `srun: {cpu-bind: none}`."
)


@dataclass(frozen=True)
class Resources:
    cores: int
    memory: int  # in bytes

    def __str__(self) -> str:
        return f"{self.cores} core(s) and {self.memory / 1e9:,.0f} GB"


@dataclass(frozen=True)
class Needs:
    wanted: Resources  # The memory is 0 if the model's size is not known here.
    least: Resources  # With less, the job would crawl or be killed.


@dataclass(frozen=True)
class Shortfall:
    message: str
    is_severe: bool  # The node has less than the least that it needs.


def _needs(submission: Submission, node: int) -> Needs:
    placement = submission.placement
    ranks, workers = placement.count("trainer", node), placement.count("server", node)
    at_once = ranks + workers
    if placement.sharing.colocated:
        at_once = max(workers, *(len(process.slots) for process in placement.on_node(node)))
    cores_each = 1
    if placement.sharing.on_gpu:
        offloads = ranks and submission.config.optimizer.offload
        cores_each = CORES_PER_GPU_WITH_OFFLOADED_ADAM if offloads else CORES_PER_GPU
    rank_bytes, worker_bytes = _process_bytes(submission)
    memory = ranks * rank_bytes + workers * worker_bytes
    wanted = Resources(cores_each * at_once, memory + DRIVER_BYTES if memory else 0)
    return Needs(wanted, least=Resources(at_once, int(MEMORY_FLOOR * memory)))


def _process_bytes(submission: Submission) -> tuple[int, int]:
    """Returns the host memory of a rank and of a server's worker, or zeros if that depends on a model out of reach."""
    plan, on_gpu = submission.plan, submission.cluster.gpus_per_node > 0
    if plan is None:
        return 0, SERVER_WORKER_HOST_BYTES if on_gpu and submission.kind == "evaluation" else 0
    if on_gpu:
        return plan.rank_host_bytes, SERVER_WORKER_HOST_BYTES
    in_place_of_a_gpu = max(stage.gpu - stage.headroom for stage in plan.stages)
    server = SERVER_WORKER_HOST_BYTES + plan.server_weights + submission.config.rollout.cpu_cache_gb * 2**30
    return plan.rank_host_bytes + in_place_of_a_gpu, server


def largest_node(cluster: Cluster) -> Resources | None:
    """Asks Slurm for the most that a node which suits the job has. Returns None if it need not or does not answer."""
    if not (_asks_for_cores(cluster) or _asks_for_memory(cluster)):
        return None
    partition = cluster.sbatch_options.get("partition") or cluster.partition
    options = [f"--partition={partition}"] if partition else []
    with suppress(RunError, ValueError):
        listing = ask_cluster(cluster.ssh.model_dump(), "nodes", *options, seconds=SINFO_SECONDS)
        rows = [line.split() for line in listing.splitlines() if partition or "* " in line]  # That marks the default.
        if cluster.gpus_per_node:
            rows = [row for row in rows if "gpu" in row[-1]] or rows
        return Resources(max(int(row[1]) for row in rows), max(int(row[2]) for row in rows) * MEGABYTE)
    return None


def _asks_for_cores(cluster: Cluster) -> bool:
    given = cluster.sbatch_options
    return given.get("exclusive") is not True and not given.keys() & {"cpus-per-task", "cpus-per-gpu", "mincpus"}


def _asks_for_memory(cluster: Cluster) -> bool:
    return not cluster.sbatch_options.keys() & {"mem", "mem-per-cpu", "mem-per-gpu"}


def resource_options(submission: Submission, node: Resources | None) -> dict[str, str]:
    """Returns sbatch's options for what the cluster file leaves open. They ask for no more than a `node` has."""
    cluster = submission.cluster
    wanted = [_needs(submission, number).wanted for number in range(submission.placement.nodes)]
    options = {}
    if _asks_for_cores(cluster):
        cores = max(own.cores for own in wanted)
        options["cpus-per-task"] = str(min(cores, node.cores) if node else cores)
    if _asks_for_memory(cluster):
        estimate = max(own.memory for own in wanted)
        memory = MEMORY_ASKED * estimate + submission.gpus_per_node * LIBRARY_BYTES_PER_GPU
        takes_all = cluster.sbatch_options.get("exclusive") is True or not estimate or (node and memory > node.memory)
        options["mem"] = "0" if takes_all else f"{math.ceil(memory / MEGABYTE)}M"
    return options


def measured_resources() -> Resources:
    """Returns what this process may use. Slurm's share counts even where nothing enforces it."""
    cores = len(os.sched_getaffinity(0))
    allocated = int(os.environ.get("SLURM_CPUS_ON_NODE", cores))
    per_node, per_core = (int(os.environ.get(f"SLURM_MEM_PER_{unit}", 0)) for unit in ("NODE", "CPU"))
    megabytes, memory = per_node or per_core * allocated, psutil.virtual_memory().total
    if megabytes > UNCOUNTED_MEMORY:
        memory = min(memory, megabytes * MEGABYTE)
    return Resources(min(cores, allocated), memory)


def find_shortfall(submission: Submission, got: list[Resources]) -> Shortfall | None:
    """Compares what each node got with the least that it needs, and then with what it wants."""
    needs = [_needs(submission, node) for node in range(len(got))]
    if problem := _first_lack(got, [own.least for own in needs]):
        return Shortfall(f"{problem} {REMEDY}", is_severe=True)
    if problem := _first_lack(got, [own.wanted for own in needs]):
        return Shortfall(f"{problem} {REMEDY}", is_severe=False)
    return None


def _first_lack(got: list[Resources], needed: list[Resources]) -> str | None:
    for number, (own, need) in enumerate(zip(got, needed, strict=True), start=1):
        if own.cores < need.cores:
            return f"Node {number} has too few cores: it got {own.cores}, and needs {need.cores}."
        if own.memory < need.memory:
            return (
                f"Node {number} has too little memory: it got {own.memory / 1e9:,.1f} GB, and needs an estimated "
                f"{need.memory / 1e9:,.1f} GB or more."
            )
    return None
