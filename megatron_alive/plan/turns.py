"""The memory of each phase of a colocated step, and the time to change turns. All of it is estimated."""

import math
from dataclasses import dataclass

from megatron_alive.config.run_models import run_models
from megatron_alive.config.schema import Config
from megatron_alive.models.architecture import Architecture
from megatron_alive.plan.gpus import Speeds
from megatron_alive.plan.memory import SERVER_WORKSPACE, RankMemory, server_memory
from megatron_alive.process.sharing import COLOCATED_SERVER_MEMORY, Sharing

# What a rank holds on its GPU while it has offloaded all that it can: CUDA's context, NCCL's buffers, and the bucket
# that it shares with a server.
OFFLOADED_RANK_BYTES = 4 * 10**9
# What a server holds on each GPU beyond its share: vLLM's budget leaves out its CUDA context and NCCL.
UNBUDGETED_SERVER_BYTES = 10**9
# What a sleeping server keeps on each GPU: its CUDA context and graphs.
SLEEPING_SERVER_BYTES = 2 * 10**9
# The time in which the servers fall asleep and wake again.
SLEEP_SECONDS = 2.0


@dataclass(frozen=True)
class Phases:
    """The bytes on the fullest GPU in each phase."""

    generation: int
    publish: int
    update: int
    weights_stay: bool  # on the GPU during generation


def phases(
    config: Config, architecture: Architecture, sharing: Sharing, rank: RankMemory, update_bytes: float, gpu_bytes: int
) -> Phases:
    """`update_bytes` is what a rank takes at the peak of an update. A second model is taken to be as large."""
    servers, trainers = _counts(config)
    generation = servers * sharing.server_memory * gpu_bytes + _beside_the_servers_share(config)
    weights_stay = trainers == 1 and generation + rank.weights <= gpu_bytes  # A run measures this.
    if weights_stay:
        generation += rank.weights
    served = server_memory(config, architecture).weights + SERVER_WORKSPACE
    publish = trainers * (rank.weights + OFFLOADED_RANK_BYTES) + rank.publishing + servers * served
    return Phases(round(generation), publish, round(update_bytes + beside_an_update(config)), weights_stay)


def beside_an_update(config: Config) -> float:
    """Returns the bytes that stay on a GPU while one trainer has its turn."""
    servers, trainers = _counts(config)
    bucket = config.rollout.bucket_mb * 2**20
    return bucket + servers * SLEEPING_SERVER_BYTES + (trainers - 1) * OFFLOADED_RANK_BYTES


def largest_server_share(config: Config, gpu_bytes: int) -> float:
    """Returns the `rollout.memory_share` that leaves the offloaded ranks what they still hold."""
    servers, _ = _counts(config)
    share = min(COLOCATED_SERVER_MEMORY, 1 - _beside_the_servers_share(config) / gpu_bytes)
    return math.floor(round(100 * share / servers, 6)) / 100


def offloaded_host_bytes(config: Config, architecture: Architecture, rank: RankMemory) -> int:
    """Returns the host memory that taking turns adds for each rank. Weights go there too while a server starts."""
    servers, trainers = _counts(config)
    frozen_weights = (servers - trainers) * server_memory(config, architecture).weights
    return rank.weights + rank.optimizer + frozen_weights


def switch_seconds(rank: RankMemory, weights_stay: bool, speeds: Speeds) -> float:
    """Returns the time of a step's two changes of turn."""
    moved = rank.optimizer if weights_stay else rank.optimizer + rank.weights
    return SLEEP_SECONDS + 2 * moved / speeds.host


def _beside_the_servers_share(config: Config) -> int:
    servers, trainers = _counts(config)
    return trainers * OFFLOADED_RANK_BYTES + servers * UNBUDGETED_SERVER_BYTES


def _counts(config: Config) -> tuple[int, int]:
    """Returns how many servers and how many trainers take turns on a GPU."""
    models = run_models(config)
    return len(models), sum(model.trains for model in models)
