"""The memory of a rank and of a server. Weights, gradients and optimizer are exact; the rest are estimates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from megatron_alive.checkpoint.architecture import Architecture
from megatron_alive.checkpoint.table import EMBEDDING, OUTPUT, ROUTER, Weight, blocks, count_parameters
from megatron_alive.config.layout import stage_layers
from megatron_alive.config.schema import Config
from megatron_alive.plan.disk import DTYPE_BYTES

# CUDA's context, NCCL's buffers, and what the allocator holds unused.
RESERVE = 3 * 10**9
# A server's own activations and CUDA graphs.
SERVER_WORKSPACE = 2 * 10**9
# How many times the mean load the busiest rank's experts are assumed to get.
EXPERT_IMBALANCE = 2
# How many times a row's keys are repeated when each branch gets a copy of its prefix.
KEY_COPIES = 4
LOGIT_CHUNK_BYTES = 10 * 2**26


@dataclass(frozen=True)
class RankMemory:
    weights: int
    gradients: int
    optimizer: int
    activations: int
    host: int

    @property
    def gpu(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + RESERVE


@dataclass(frozen=True)
class ServerMemory:
    """On each of a server's GPUs."""

    weights: int
    token: int  # one token's keys and values

    def cache(self, allowed: float) -> float:
        return allowed - self.weights - SERVER_WORKSPACE


def rank_memory(config: Config, model: Architecture, stage: int, longest_sequence: int) -> RankMemory:
    """Of the fullest rank of a pipeline stage."""
    parallel, width = config.parallel, DTYPE_BYTES[config.model.dtype]
    embedding, layer, head = blocks(replace(model, layers=1))
    layers = stage_layers(model.layers, parallel.pipeline)[stage]
    is_first, is_last = stage == 0, stage == parallel.pipeline - 1
    held = layer * layers + embedding * (is_first or (is_last and model.tied)) + head * is_last
    # Megatron's DDP keeps experts in a buffer of their own, and so a tied embedding that two stages hold.
    buffers: dict[str, list[int]] = {"dense": [], "experts": [], "tied": [], "frozen": []}
    for weight in held:
        if len(weight.index) == 2:
            buffers["experts"] += [weight.size] * (weight.index[1] % parallel.expert == 0)
        elif weight.key == ROUTER and config.actor.freeze_router:
            buffers["frozen"].append(weight.size)
        else:
            is_tied = weight.key == EMBEDDING and model.tied and parallel.pipeline > 1
            buffers["tied" if is_tied else "dense"].append(_shard_size(weight, parallel.tensor))
    frozen, elements, own = sum(buffers.pop("frozen")), 0, 0
    for name, sizes in buffers.items():
        replicas = parallel.data * parallel.tensor // parallel.expert if name == "experts" else parallel.data
        elements += (padded := _buffer_size(sizes, replicas))
        own += min(padded // replicas, sum(sizes))

    weights, optimizer = (elements + frozen) * width, own * (8 if width == 4 else 12)
    # Megatron saves and loads a rank's optimizer state whole, not spread over its replicas.
    host = weights + 12 * elements + 2 * weights * bool(config.objective.constructor_kl or config.objective.solver_kl)
    if config.optimizer.offload:
        host, optimizer = host + optimizer + 4 * own, 0
    tokens = max(config.actor.row_tokens, longest_sequence)
    activations = _activations(config, model, layers * (parallel.pipeline - stage), is_last, tokens)
    publishing = 2 * width * max(sum(w.size for w in block) for block in (embedding, layer))
    passing = max(activations, (publishing + int(config.rollout.bucket_mb * 2**20)) * is_first)
    return RankMemory(weights, 4 * elements, optimizer, passing, host)


def server_memory(config: Config, model: Architecture) -> ServerMemory:
    width, tensor = DTYPE_BYTES[config.model.dtype], config.rollout.tensor
    parameters = count_parameters(model)
    token = 2 * model.layers * max(1, model.kv_heads // tensor) * model.head_size
    return ServerMemory(width * parameters // tensor, width * token)


def _shard_size(weight: Weight, tensor: int) -> int:
    if weight.key in (EMBEDDING, OUTPUT):
        return _padded(weight.shape[0], tensor) * weight.shape[1] // tensor
    return weight.size if "norm" in weight.key or weight.key == ROUTER else weight.size // tensor


def _buffer_size(sizes: Sequence[int], replicas: int) -> int:
    return _padded(sum(_padded(size, 64) for size in sizes), math.lcm(replicas, 128))


def _padded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _activations(config: Config, model: Architecture, layers_in_flight: int, has_head: bool, tokens: int) -> int:
    """What the backward pass needs of each layer, counted for torch's unfused kernels."""
    hidden, width = model.hidden_size, DTYPE_BYTES[config.model.dtype]
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    attention = 2 * hidden + 4 * queries + (3 + 2 * KEY_COPIES) * keys
    mlp = 4 * model.mlp_size
    if model.experts:
        imbalance = EXPERT_IMBALANCE if config.parallel.expert > 1 else 1
        mlp = model.active_experts * imbalance * (2 * hidden + mlp)
    layer = attention + 2 * hidden + mlp
    # One more layer's worth, for the gradients of the one that is being worked on.
    kept = layers_in_flight * hidden + 2 * layer if config.actor.recompute else (layers_in_flight + 1) * layer
    head = LOGIT_CHUNK_BYTES + (4 + 2 * width) * model.vocabulary * hidden // config.parallel.tensor
    return tokens * kept * width // config.parallel.tensor + head * has_head
