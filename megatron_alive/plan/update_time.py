"""The modelled time of a step's updates. It is a closed form of what `alive plan --trace` adds up kernel by kernel."""

import math

from megatron_alive.config.layout import stage_layers
from megatron_alive.config.schema import Config
from megatron_alive.models.architecture import Architecture
from megatron_alive.models.table import weights_per_token
from megatron_alive.plan.disk import DTYPE_BYTES
from megatron_alive.plan.gpus import Speeds
from megatron_alive.plan.layers import planned_layers
from megatron_alive.plan.memory import FLOAT32_BYTES, fullest_stages, layer_elements, stage_elements
from megatron_alive.plan.recomputation import planned_recomputation
from megatron_alive.plan.workload import Workload

# In units of a forward pass. Attention's backward pass recomputes its scores.
BACKWARD_PASSES = 2
ATTENTION_BACKWARD_PASSES = 2.5
# These four are fitted to traces: how often a pass moves each activation, the bytes that a row moves for each logit
# and for each weight's gradient, and the kernels of one pass through a layer.
ACTIVATION_MOVES = 1
LOGIT_BYTES = 8
GRADIENT_BYTES = 12
LAYER_LAUNCHES = 40
# The bytes that an update moves for each parameter, and how many parameters Adam steps a second on a rank's CPU cores.
ADAM_BYTES = 70
HOST_ADAM_RATE = 4e8


def update_seconds(config: Config, architecture: Architecture, workload: Workload, speeds: Speeds) -> float:
    """Returns the time in which the trainer takes all of a step's samples through all its updates."""
    parallel, objective = config.parallel, config.objective
    updates = objective.updates_per_step
    query = workload.query_tokens
    # Every row starts with its own copy of a query.
    room = max(config.actor.row_tokens - query, workload.solution_tokens)
    new_tokens = workload.tokens.trained / updates / parallel.data
    rows = max(1, math.ceil(new_tokens / room))
    row_tokens = query + max(new_tokens / rows, workload.solution_tokens)

    stages = fullest_stages(parallel.pipeline)
    row = max(row_seconds(config, architecture, workload, speeds, stage, row_tokens) for stage in stages)
    slots = rows + parallel.pipeline - 1  # The pipeline fills and drains in every update.
    # Old log-probabilities take a forward pass for every update but the first, and a KL penalty one for all.
    forward_passes = updates - 1
    if objective.constructor_kl or objective.solver_kl:
        forward_passes += updates
    if objective.has_slow_copy:  # Its rows hold a hint too, which is about as long as a solution.
        forward_passes += 2 * updates
    optimizer = max(_optimizer_seconds(config, architecture, speeds, stage) for stage in stages)
    return slots * row * (updates + forward_passes / _passes(config)) + updates * optimizer


def row_seconds(
    config: Config, architecture: Architecture, workload: Workload, speeds: Speeds, stage: int, tokens: float
) -> float:
    """Returns the time of one row's forward and backward passes on a pipeline stage, with their collectives."""
    parallel = config.parallel
    layers = stage_layers(architecture.layers, parallel.pipeline)[stage]
    recomputation = planned_recomputation(config, architecture, stage)
    forward_passes = 1 + recomputation.layers / layers
    layer = _layer_seconds(config, architecture, workload, speeds, tokens, forward_passes)
    seconds = layers * (layer + _exchange_seconds(config, architecture, speeds, tokens, forward_passes))
    elements = stage_elements(config, architecture, stage)
    seconds += (elements.buffered + elements.merged) * GRADIENT_BYTES / speeds.memory
    if stage == parallel.pipeline - 1:
        logits = (tokens - workload.query_tokens) * architecture.vocabulary / parallel.tensor
        passes = 1 + recomputation.logits + BACKWARD_PASSES
        flops = passes * 2 * logits * architecture.hidden_size
        seconds += flops / speeds.products_in(config.model.dtype) + logits * LOGIT_BYTES / speeds.memory
    return seconds


def _passes(config: Config) -> int:
    """Returns what a row costs a layer, in forward passes."""
    forward = 2 if config.actor.recompute else 1
    return forward + BACKWARD_PASSES


def _layer_seconds(
    config: Config, architecture: Architecture, workload: Workload, speeds: Speeds, tokens: float, forward_passes: float
) -> float:
    passes = forward_passes + BACKWARD_PASSES
    own_tokens = tokens / config.parallel.tensor
    query_width = architecture.heads * architecture.head_size
    products = passes * 2 * weights_per_token(architecture) * own_tokens / speeds.products_in(config.model.dtype)

    keys = workload.query_tokens + workload.solution_tokens / 2
    attention_passes = passes - BACKWARD_PASSES + ATTENTION_BACKWARD_PASSES
    attention = attention_passes * 4 * query_width * keys * own_tokens / speeds.attention

    elements = layer_elements(architecture, planned_layers(config), expert_load=1)
    activation_bytes = sum(elements) * DTYPE_BYTES[config.model.dtype]
    elementwise = passes * ACTIVATION_MOVES * activation_bytes * own_tokens / speeds.memory
    return products + attention + elementwise + passes * LAYER_LAUNCHES * speeds.launch_seconds


def _exchange_seconds(
    config: Config, architecture: Architecture, speeds: Speeds, tokens: float, forward_passes: float
) -> float:
    """Returns the time of one layer's tensor-parallel and expert-parallel collectives."""
    tensor, expert = config.parallel.tensor, config.parallel.expert
    row_bytes = tokens * architecture.hidden_size * DTYPE_BYTES[config.model.dtype]
    crossings = forward_passes + 1
    # Attention and a dense or shared MLP gather and scatter the row at each crossing, and once more for gradients.
    sharded_blocks = 1 if architecture.experts and not architecture.features.shared_size else 2
    tensor_bytes = sharded_blocks * (2 * crossings + 1) * row_bytes * (tensor - 1) / tensor
    expert_bytes = 2 * crossings * architecture.active_experts * row_bytes / tensor * (expert - 1) / expert
    return tensor_bytes / speeds.among(tensor) + expert_bytes / speeds.among(expert)


def _optimizer_seconds(config: Config, architecture: Architecture, speeds: Speeds, stage: int) -> float:
    """Returns the time to sum the gradients, to step, and to gather the new weights."""
    parallel = config.parallel
    elements = stage_elements(config, architecture, stage)
    element_bytes = FLOAT32_BYTES + DTYPE_BYTES[config.model.dtype]
    sent = elements.buffered - elements.optimized
    seconds = sent * element_bytes / speeds.among(parallel.tensor * parallel.data)
    if config.optimizer.offload:
        return seconds + elements.optimized * (2 * FLOAT32_BYTES / speeds.host + 1 / HOST_ADAM_RATE)
    return seconds + elements.optimized * ADAM_BYTES / speeds.memory
