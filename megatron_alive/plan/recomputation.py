"""Estimates what `actor.recompute=auto` keeps for the backward pass. A run starts from this choice, and measures."""

from bisect import bisect_left
from collections.abc import Sequence

from megatron_alive.actor.messages import Recomputation
from megatron_alive.config.gpus import find_card
from megatron_alive.config.layout import stage_layers
from megatron_alive.config.schema import Config
from megatron_alive.models.architecture import Architecture
from megatron_alive.plan import fit, turns
from megatron_alive.plan.gpus import DEFAULT_GPU
from megatron_alive.plan.memory import fixed_recomputation, rank_memory
from megatron_alive.plan.workload import step_workload
from megatron_alive.process.sharing import Sharing, decide_sharing

# How much of a trainer's room is filled. The rest is for fragmentation, and for rows that need more than expected.
FILLED = 0.9


def choose_recomputation(
    config: Config, architecture: Architecture, stage: int, sharing: Sharing, gpu_bytes: int
) -> Recomputation:
    """Keeps the logits if they fit, since they save the most for their size, and then as many layers as fit."""
    layers = stage_layers(architecture.layers, config.parallel.pipeline)[stage]
    room = FILLED * _trainer_room(config, sharing, gpu_bytes)
    longest_sequence = step_workload(config).longest_sequence

    def fits(recomputed_layers: int, logits: bool) -> bool:
        recomputation = Recomputation(recomputed_layers, logits)
        return rank_memory(config, architecture, stage, longest_sequence, recomputation).gpu <= room

    logits = not fits(layers, logits=False)
    fewest = bisect_left(range(layers), True, key=lambda count: fits(count, logits))
    return Recomputation(fewest, logits)


def planned_recomputation(config: Config, architecture: Architecture, stage: int) -> Recomputation:
    """Returns what a stage recomputes on `plan.gpu`, for any value of `actor.recompute`."""
    if config.actor.recompute != "auto":
        return fixed_recomputation(config, architecture, stage)
    gpu_bytes = find_card(config.plan.gpu or DEFAULT_GPU).bytes
    return choose_recomputation(config, architecture, stage, decide_sharing(config, on_gpu=True), gpu_bytes)


def describe_recomputation(by_stage: Sequence[Recomputation]) -> str:
    layers = f"{sum(stage.layers for stage in by_stage)} layer(s)"
    return f"{layers} and the logits" if by_stage[-1].logits else f"{layers} but not the logits"


def _trainer_room(config: Config, sharing: Sharing, gpu_bytes: int) -> float:
    if sharing.colocated:
        return gpu_bytes - turns.beside_an_update(config)
    trainers, servers = fit.models_on_a_gpu(config, sharing)
    return gpu_bytes * (1 - servers * sharing.server_memory) / max(trainers, 1)
