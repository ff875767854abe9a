"""The memory of a rank and of a server. Weights, gradients and optimizer are exact; the rest are estimates."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from megatron_alive.actor.messages import Recomputation
from megatron_alive.config.layout import stage_ranges
from megatron_alive.config.schema import ParallelConfig
from megatron_alive.config.serving import FP8_BLOCK
from megatron_alive.models.adapters import Lora, adapter_weights
from megatron_alive.models.architecture import Architecture
from megatron_alive.models.table import (
    EMBEDDING,
    OUTPUT,
    Weight,
    count_parameters,
    distinct_layers,
    embedding_weights,
    head_weights,
)
from megatron_alive.models.weight_files import SHARD_BYTES
from megatron_alive.plan.activations import activation_bytes
from megatron_alive.plan.disk import DTYPE_BYTES, FLOAT32_BYTES
from megatron_alive.plan.run import PlannedRun, TrainerSetup

# CUDA's context, NCCL's buffers, and what the allocator holds unused.
RESERVE = 3 * 10**9
# How many times the mean load the busiest rank's experts are assumed to get.
EXPERT_IMBALANCE = 2
# Python with torch and Megatron, and what they keep for each tensor.
PROCESS_BYTES = 10**9
# Megatron's DDP pads each parameter, and each whole buffer, to a multiple of so many elements.
PARAMETER_ALIGNMENT = 64
BUFFER_ALIGNMENT = 128
# A weight whose key holds one of these is whole on every tensor-parallel rank.
REPLICATED = ("norm", ".router.", "_down_proj.", ".gate_weight", ".linear_proj.bias")


@dataclass(frozen=True)
class RankMemory:
    """A rank's memory in bytes. All but `host` is on its GPU."""

    weights: int
    gradients: int
    optimizer: int
    activations: int  # at their peak, with tokens spread evenly over the experts
    headroom: int  # for CUDA and NCCL, and for what uneven routing or a weight sync needs beyond `activations`
    host: int  # at its peak, without what CUDA's libraries take there
    publishing: int  # rank 0's gathered layer and bucket, which `activations` and `headroom` cover together

    @property
    def while_publishing(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.publishing + RESERVE

    @property
    def gpu(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.headroom


@dataclass(frozen=True)
class Elements:
    """How many parameter elements a rank holds."""

    buffered: int  # in DDP's buffers, with their padding
    frozen: int  # outside them, and without gradients
    merged: int  # of the frozen ones, those that LoRA adapts
    optimized: int  # in this rank's shard of the distributed optimizer
    largest: int  # of any whole weight of its stage
    # Those that are float32 in a model that is not:
    held_float32: int
    optimized_float32: int


@dataclass(frozen=True)
class ParameterCounts:
    total: int
    active: int  # for one token
    in_experts: int


@dataclass(frozen=True)
class ServedBytes:
    total: int
    in_experts: int


@cache
def parameter_counts(architecture: Architecture) -> ParameterCounts:
    total = count_parameters(architecture)
    active = count_parameters(architecture, architecture.active_experts)
    return ParameterCounts(total, active, in_experts=total - count_parameters(architecture, experts=0))


def fullest_stages(trainer: TrainerSetup) -> list[int]:
    """Returns the pipeline stages that may be the fullest or the slowest: both ends, and each kind of middle one.

    Of middle stages with the same layers, the first has the most rows in flight.
    """
    architecture, stages = trainer.architecture, trainer.stage_ranges
    first_with: dict[object, int] = {}
    for stage, layers in enumerate(stages[1:-1], start=1):
        first_with.setdefault(tuple((architecture.layer_kind(n), architecture.has_experts(n)) for n in layers), stage)
    return sorted({0, *first_with.values(), len(stages) - 1})


def stage_elements(trainer: TrainerSetup, stage: int) -> Elements:
    actor = trainer.actor
    return _count_elements(trainer.architecture, actor.parallel, stage, actor.freeze_router, actor.lora, actor.dtype)


def fixed_recomputation(trainer: TrainerSetup) -> list[Recomputation]:
    """Returns what `actor.recompute` means for each stage if it is true or false. For `auto`, the leanest choice."""
    return [Recomputation(layers if trainer.actor.recompute else 0, logits=True) for layers in trainer.stage_layers]


def rank_memory(trainer: TrainerSetup, stage: int, recomputation: Recomputation) -> RankMemory:
    """Returns the memory of the fullest rank of a pipeline stage."""
    actor, architecture, dtype_bytes = trainer.actor, trainer.architecture, trainer.dtype_bytes
    elements = stage_elements(trainer, stage)

    weights = (elements.buffered + elements.frozen) * dtype_bytes
    weights += elements.held_float32 * (FLOAT32_BYTES - dtype_bytes)
    gradients = elements.buffered * FLOAT32_BYTES
    # Adam has two moments. Float32 weights are their own master weights, and others need a third tensor.
    master_weights = 0 if dtype_bytes == FLOAT32_BYTES else elements.optimized - elements.optimized_float32
    slow_copy = elements.optimized * FLOAT32_BYTES if actor.objective.has_slow_copy else 0
    optimizer = (2 * elements.optimized + master_weights) * FLOAT32_BYTES + slow_copy

    # Loading holds a weight's parts and their join.
    host = PROCESS_BYTES + 2 * dtype_bytes * elements.largest
    if actor.objective.has_kl and not actor.lora:
        host += 2 * weights  # the starting weights, and the present ones while those are swapped in
    if slow_copy:
        host += elements.optimized * dtype_bytes  # the present weights, while it takes their place
    if actor.optimizer.offload:
        optimizer = 0
        host += slow_copy
        host += 4 * elements.optimized * FLOAT32_BYTES  # master weights, two moments, and a copy of the gradients
        # Megatron copies all the rank's weights before it shards them, and torch keeps pinned memory once it has it.
        host += elements.buffered * FLOAT32_BYTES

    publishing = 0
    if stage == 0:  # Rank 0 exports and publishes.
        whole_model = dtype_bytes * parameter_counts(architecture).total
        host += min(whole_model, SHARD_BYTES)  # It holds a file's tensors and the next one.
        publishing = 2 * dtype_bytes * _largest_block(architecture) + min(whole_model, trainer.bucket_bytes)

    imbalance = EXPERT_IMBALANCE if actor.parallel.expert > 1 else 1
    even = activation_bytes(trainer, stage, recomputation, elements.merged, expert_load=1)
    uneven = activation_bytes(trainer, stage, recomputation, elements.merged, expert_load=imbalance)
    # Before the optimizer exists, the weights that train are held twice while DDP moves them into its buffer.
    transient = max(even, elements.buffered * dtype_bytes - optimizer)
    return RankMemory(
        weights=weights,
        gradients=gradients,
        optimizer=optimizer,
        activations=transient,
        headroom=RESERVE + max(transient, uneven, publishing) - transient,
        host=host,
        publishing=publishing,
    )


def server_weights(run: PlannedRun) -> int:
    """Returns the bytes of the weights on each of a server's GPUs."""
    served = served_bytes(run.trainer.architecture, run.trainer.actor.dtype, run.rollout.quantization)
    return served.total // run.rollout.tensor


@cache
def served_bytes(architecture: Architecture, dtype: str, quantization: str) -> ServedBytes:
    """Returns the size of a whole model in a server. FP8 has a byte for each element, and a scale for each block."""
    total = DTYPE_BYTES[dtype] * parameter_counts(architecture).total
    in_experts = DTYPE_BYTES[dtype] * parameter_counts(architecture).in_experts
    if quantization != "fp8":
        return ServedBytes(total, in_experts)
    for layer, copies in distinct_layers(architecture, range(architecture.layers)):
        for weight in filter(_is_quantised, layer):
            blocks = math.prod(math.ceil(side / FP8_BLOCK) for side in weight.shape)
            saved = copies * ((DTYPE_BYTES[dtype] - 1) * weight.size - FLOAT32_BYTES * blocks)
            total -= saved
            in_experts -= saved if weight.is_expert else 0
    return ServedBytes(total, in_experts)


def _is_quantised(weight: Weight) -> bool:
    """Of a layer's weights, all matrices are but the router and the shared expert's gate."""
    return len(weight.shape) == 2 and not (weight.is_router or weight.key.endswith(".gate_weight"))


@cache
def _stage_weights(architecture: Architecture, stage: int, stages: int) -> list[tuple[Weight, int]]:
    """Returns a pipeline stage's distinct whole weights, each with how many times it occurs, for one expert."""
    is_last = stage == stages - 1
    weights = []
    for layer, copies in distinct_layers(architecture, stage_ranges(architecture.layers, stages)[stage]):
        weights += [(weight, copies) for weight in layer if weight.expert in (None, 0) and not weight.is_router_bias]
    if stage == 0 or (is_last and architecture.tied):
        weights += [(weight, 1) for weight in embedding_weights(architecture)]
    if is_last:
        weights += [(weight, 1) for weight in head_weights(architecture)]
    return weights


@cache
def _largest_block(architecture: Architecture) -> int:
    """Returns the elements of the embedding or of the largest layer, whichever has more."""
    layers = distinct_layers(architecture, range(architecture.layers))
    blocks = [embedding_weights(architecture), *(layer for layer, _ in layers)]
    return max(sum(weight.size for weight in block) for block in blocks)


@cache
def _count_elements(
    architecture: Architecture, parallel: ParallelConfig, stage: int, freeze_router: bool, lora: Lora | None, dtype: str
) -> Elements:
    # Megatron's DDP keeps experts in a buffer of their own, and so a tied embedding that two stages hold, and
    # parameters of another dtype. Each buffer is counted as how many parameters it has of each size.
    dense, experts, tied_embedding, in_float32 = (Counter[int]() for _ in range(4))
    frozen = frozen_float32 = merged = 0
    weights = _stage_weights(architecture, stage, parallel.pipeline)
    for weight, copies in weights:
        if weight.is_expert:
            copies *= architecture.experts // parallel.expert
        size = weight.size if weight.is_expert else _shard_size(weight, parallel.tensor)
        buffer = experts if weight.is_expert else dense
        if weight.is_float32 and dtype != "float32":
            buffer = in_float32
        if lora:
            frozen += copies * size
            if buffer is in_float32:
                frozen_float32 += copies * size
            if lora.adapts(weight):
                merged += copies * size
            for factor in adapter_weights(architecture, lora, weight):
                buffer[factor.size] += copies
        elif ".router." in weight.key and freeze_router:
            frozen += copies * size
        elif weight.key == EMBEDDING and architecture.tied and parallel.pipeline > 1:
            tied_embedding[size] += copies
        else:
            buffer[size] += copies

    expert_replicas = parallel.data * parallel.tensor // parallel.expert
    float32_buffer = _buffer_size(in_float32, parallel.data)
    buffers = [
        _buffer_size(dense, parallel.data),
        _buffer_size(experts, expert_replicas),
        _buffer_size(tied_embedding, parallel.data),
        float32_buffer,
    ]
    return Elements(
        buffered=sum(buffer.padded for buffer in buffers),
        frozen=frozen,
        merged=merged,
        optimized=sum(buffer.optimized for buffer in buffers),
        largest=max(weight.size for weight, _ in weights),
        held_float32=float32_buffer.padded + frozen_float32,
        optimized_float32=float32_buffer.optimized,
    )


def _shard_size(weight: Weight, tensor: int) -> int:
    """Returns the elements of a weight on one of `tensor` tensor-parallel ranks."""
    if weight.key in (EMBEDDING, OUTPUT):
        vocabulary, hidden = weight.shape
        return _round_up(vocabulary, tensor) * hidden // tensor
    is_replicated = any(part in weight.key for part in REPLICATED)
    return weight.size if is_replicated else weight.size // tensor


class _BufferSize(NamedTuple):
    padded: int
    optimized: int  # the first rank's shard of it


def _buffer_size(sizes: Counter[int], replicas: int) -> _BufferSize:
    elements = sum(_round_up(size, PARAMETER_ALIGNMENT) * count for size, count in sizes.items())
    padded = _round_up(elements, math.lcm(replicas, BUFFER_ALIGNMENT))
    return _BufferSize(padded, min(padded // replicas, sum(size * count for size, count in sizes.items())))


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
