"""The memory of a rank and of a server. Weights, gradients and optimizer are exact; the rest are estimates.

Activations are counted for the planned layers, as `alive plan --trace` runs them.
"""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cache

from megatron_alive.actor.messages import Recomputation
from megatron_alive.actor.settings import CHUNK_LOGITS, FUSED_CHUNK_LOGITS
from megatron_alive.config.layout import stage_ranges
from megatron_alive.config.schema import ParallelConfig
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
    layer_weights,
)
from megatron_alive.models.weight_files import SHARD_BYTES
from megatron_alive.plan.run import Layers, PlannedRun, TrainerSetup

# CUDA's context, NCCL's buffers, and what the allocator holds unused.
RESERVE = 3 * 10**9
# Transformer Engine's buffers for cuBLAS: one for dense products, and one for each of the experts' four streams.
CUBLAS_WORKSPACE = 32 * 2**20
EXPERT_STREAMS = 4
# How many times the mean load the busiest rank's experts are assumed to get.
EXPERT_IMBALANCE = 2
# Python with torch and Megatron, and what they keep for each tensor.
PROCESS_BYTES = 10**9
FLOAT32_BYTES = 4
# Megatron's DDP pads each parameter, and each whole buffer, to a multiple of so many elements.
PARAMETER_ALIGNMENT = 64
BUFFER_ALIGNMENT = 128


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
class ServerMemory:
    """The bytes on each of a server's GPUs."""

    weights: int
    token: int  # one token's keys and values


@dataclass(frozen=True)
class Elements:
    """How many parameter elements a rank holds."""

    buffered: int  # in DDP's buffers, with their padding
    frozen: int  # outside them, and without gradients
    merged: int  # of the frozen ones, those that LoRA adapts
    optimized: int  # in this rank's shard of the distributed optimizer
    largest: int  # of any whole weight of its stage


@dataclass(frozen=True)
class ParameterCounts:
    total: int
    active: int  # for one token
    in_experts: int


@cache
def parameter_counts(architecture: Architecture) -> ParameterCounts:
    total = count_parameters(architecture)
    active = count_parameters(architecture, architecture.active_experts)
    return ParameterCounts(total, active, in_experts=total - count_parameters(architecture, experts=0))


def fullest_stages(stages: int) -> list[int]:
    """Returns the pipeline stages that may be the fullest or the slowest. No middle one holds more than the first."""
    return sorted({0, min(1, stages - 1), stages - 1})


def stage_elements(trainer: TrainerSetup, stage: int) -> Elements:
    actor = trainer.actor
    return _count_elements(trainer.architecture, actor.parallel, stage, actor.freeze_router, actor.lora)


def rank_memory(trainer: TrainerSetup, stage: int, recomputation: Recomputation) -> RankMemory:
    """Returns the memory of the fullest rank of a pipeline stage."""
    actor, architecture, dtype_bytes = trainer.actor, trainer.architecture, trainer.dtype_bytes
    elements = stage_elements(trainer, stage)

    weights = (elements.buffered + elements.frozen) * dtype_bytes
    gradients = elements.buffered * FLOAT32_BYTES
    # Adam has two moments. Float32 weights are their own master weights, and others need a third tensor.
    optimizer_tensors = 2 if dtype_bytes == FLOAT32_BYTES else 3
    slow_copy = elements.optimized * FLOAT32_BYTES if actor.objective.has_slow_copy else 0
    optimizer = elements.optimized * optimizer_tensors * FLOAT32_BYTES + slow_copy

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
    even = _activations(trainer, stage, recomputation, expert_load=1)
    uneven = _activations(trainer, stage, recomputation, expert_load=imbalance)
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


def server_memory(run: PlannedRun) -> ServerMemory:
    architecture, dtype_bytes, tensor = run.trainer.architecture, run.trainer.dtype_bytes, run.rollout.tensor
    if latent := architecture.features.latent:  # Every GPU caches the whole latent vector.
        cached = latent.key_value_rank + latent.rotary_size
    else:
        cached = 2 * max(1, architecture.kv_heads // tensor) * architecture.head_size
    return ServerMemory(
        weights=dtype_bytes * parameter_counts(architecture).total // tensor,
        token=dtype_bytes * architecture.layers * cached,
    )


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
    """Returns the elements of the embedding or of the last layer, whichever has more."""
    blocks = embedding_weights(architecture), layer_weights(architecture, architecture.layers - 1)
    return max(sum(weight.size for weight in block) for block in blocks)


@cache
def _count_elements(
    architecture: Architecture, parallel: ParallelConfig, stage: int, freeze_router: bool, lora: Lora | None
) -> Elements:
    # Megatron's DDP keeps experts in a buffer of their own, and so a tied embedding that two stages hold.
    # Each buffer is counted as how many parameters it has of each size.
    dense, experts, tied_embedding = Counter[int](), Counter[int](), Counter[int]()
    frozen = merged = 0
    weights = _stage_weights(architecture, stage, parallel.pipeline)
    for weight, copies in weights:
        if weight.is_expert:
            copies *= architecture.experts // parallel.expert
        size = weight.size if weight.is_expert else _shard_size(weight, parallel.tensor)
        buffer = experts if weight.is_expert else dense
        if lora:
            frozen += copies * size
            if lora.adapts(weight):
                merged += copies * size
            for factor in adapter_weights(architecture, lora, weight):
                buffer[factor.size] += copies
        elif weight.is_router and freeze_router:
            frozen += copies * size
        elif weight.key == EMBEDDING and architecture.tied and parallel.pipeline > 1:
            tied_embedding[size] += copies
        else:
            buffer[size] += copies

    expert_replicas = parallel.data * parallel.tensor // parallel.expert
    buffered = optimized = 0
    for sizes, replicas in [(dense, parallel.data), (experts, expert_replicas), (tied_embedding, parallel.data)]:
        buffer_size = _buffer_size(sizes, replicas)
        buffered += buffer_size
        optimized += min(buffer_size // replicas, sum(size * count for size, count in sizes.items()))
    return Elements(buffered, frozen, merged, optimized, largest=max(weight.size for weight, _ in weights))


def _shard_size(weight: Weight, tensor: int) -> int:
    """Returns the elements of a weight on one of `tensor` tensor-parallel ranks."""
    if weight.key in (EMBEDDING, OUTPUT):
        vocabulary, hidden = weight.shape
        return _round_up(vocabulary, tensor) * hidden // tensor
    is_replicated = any(part in weight.key for part in ("norm", ".router.", "_down_proj.", ".gate_weight"))
    return weight.size if is_replicated else weight.size // tensor


def _buffer_size(sizes: Counter[int], replicas: int) -> int:
    elements = sum(_round_up(size, PARAMETER_ALIGNMENT) * count for size, count in sizes.items())
    return _round_up(elements, math.lcm(replicas, BUFFER_ALIGNMENT))


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _activations(trainer: TrainerSetup, stage: int, recomputation: Recomputation, expert_load: int) -> int:
    """Returns the bytes that the backward pass keeps, and on top the larger of the head's work and one layer's."""
    architecture, parallel, dtype_bytes = trainer.architecture, trainer.actor.parallel, trainer.dtype_bytes
    tokens, layers, kind = trainer.row_tokens, trainer.stage_layers[stage], trainer.layers
    column_bytes = tokens * dtype_bytes // parallel.tensor  # for one element of every token of the row
    saved, transient = (elements * column_bytes for elements in _layer_elements(architecture, kind, expert_load))
    # LoRA's merged weights are saved like activations, and have a gradient while their layer is worked on.
    merged_bytes = stage_elements(trainer, stage).merged * dtype_bytes // layers
    saved += merged_bytes
    transient += merged_bytes
    if architecture.experts and not merged_bytes:  # The experts' gradient exists before it is added to the buffer.
        own_experts = architecture.experts // parallel.expert
        transient = max(transient, own_experts * 2 * architecture.mlp_size * architecture.hidden_size * dtype_bytes)

    # Of a recomputed layer only the input is kept. Those layers come first, so the others' memory is free by then.
    inputs = recomputation.layers * architecture.hidden_size * column_bytes
    kept = (layers - recomputation.layers) * saved
    last_row = max(kept, saved) + transient
    if stage == parallel.pipeline - 1:
        last_row = max(last_row, kept + _head_bytes(trainer, recomputation))
    other_rows = parallel.pipeline - stage - 1
    lasting = _lasting_bytes(architecture, kind, layers, tokens // parallel.tensor)
    return other_rows * (inputs + kept) + inputs + last_row + lasting


def _lasting_bytes(architecture: Architecture, kind: Layers, layers: int, own_tokens: int) -> int:
    """Returns what outlasts a pass, even a recomputed one: each layer's map of tokens to experts, and workspaces."""
    experts = architecture.experts
    if kind == "torch":  # A flag for each expert, and two int64 for each copy of a token.
        return layers * own_tokens * (experts + 2 * 8 * architecture.active_experts)
    if not experts:
        return CUBLAS_WORKSPACE
    # A flag and two int32 for each expert.
    return layers * own_tokens * experts * (1 + 2 * 4) + (1 + EXPERT_STREAMS) * CUBLAS_WORKSPACE


def _layer_elements(architecture: Architecture, kind: Layers, expert_load: int) -> tuple[int, int]:
    """Returns the elements that a layer saves of each token for the backward pass, and those it holds only briefly."""
    hidden, mlp = architecture.hidden_size, architecture.mlp_size
    queries = architecture.heads * architecture.head_size
    keys = architecture.kv_heads * architecture.head_size
    # A layer saves the input and output of both its norms; the projected query, key and value; the query and key
    # again before their norms, if any, and after rotation; and attention's output.
    saved = 4 * hidden + 3 * queries + 3 * keys
    if architecture.features.qk_norm:
        saved += queries + keys
    if not architecture.experts:
        return saved + 3 * mlp, 2 * mlp
    saved += 3 * architecture.features.shared_size
    # Each copy of a token is saved with its gate and up, and exists three more times in the exchange.
    copies = architecture.active_experts * expert_load
    saved += copies * (hidden + 2 * mlp)
    transient = copies * 3 * hidden
    if kind == "transformer_engine":  # These also save their second product's input, and hold one more copy.
        saved += copies * mlp
        transient += copies * hidden
    return saved, transient


def _head_bytes(trainer: TrainerSetup, recomputation: Recomputation) -> int:
    actor, architecture, dtype_bytes = trainer.actor, trainer.architecture, trainer.dtype_bytes
    logit_bytes = FLOAT32_BYTES if actor.float32_head else dtype_bytes
    logits = trainer.row_tokens * architecture.vocabulary // actor.parallel.tensor
    is_fused = actor.compiles(on_gpu=True)
    chunk = min(logits, FUSED_CHUNK_LOGITS if is_fused else CHUNK_LOGITS)
    held = logit_bytes * (chunk if recomputation.logits else logits)
    if not is_fused:
        held += FLOAT32_BYTES * chunk
    elif logit_bytes != dtype_bytes:  # Their gradient is rounded for its products.
        held += dtype_bytes * chunk
    hidden_copies = 3 * trainer.row_tokens * architecture.hidden_size * dtype_bytes
    # The embedding's gradient exists whole before it is added to the buffer.
    embedding_gradient = 0 if actor.lora else architecture.vocabulary * architecture.hidden_size * dtype_bytes
    return max(held + hidden_copies, embedding_gradient // actor.parallel.tensor)
