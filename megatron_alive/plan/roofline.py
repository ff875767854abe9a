"""The modelled time of a step. Work takes the longer of its arithmetic and of reading its bytes.

Nothing here is fitted to the trace. The constants are assumptions, which `alive launch --smoke` replaces by measuring.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from megatron_alive.actor.arithmetic import token_products
from megatron_alive.actor.messages import Recomputation
from megatron_alive.config.serving import has_whole_experts
from megatron_alive.plan.disk import FLOAT32_BYTES
from megatron_alive.plan.fit import cache_bytes, servers_have_room
from megatron_alive.plan.memory import EXPERT_IMBALANCE, fullest_stages, parameter_counts, served_bytes, stage_elements
from megatron_alive.plan.run import PlannedRun
from megatron_alive.plan.workload import Generations

# The fractions of a large kernel's speed that a whole training pass, and the small kernels of decoding, reach.
TRAINING_EFFICIENCY = 0.6
DECODING_EFFICIENCY = 0.7
BACKWARD_PASSES = 2  # in units of a forward pass
# Adam reads a gradient, and reads and writes a master weight and two moments, all in float32.
ADAM_BYTES = 7 * FLOAT32_BYTES
HOST_ADAM_RATE = 4e8  # parameters a second, on a rank's CPU cores
# What each decoding step takes besides: for a layer's kernels, for its two all-reduces, and for a sequence on the host.
LAYER_SECONDS = 60e-6
ALL_REDUCE_SECONDS = 20e-6
SEQUENCE_SECONDS = 15e-6
# A weight sync's Python and HTTP for each layer, and the bytes a second that are written to files and read back.
SYNC_LAYER_SECONDS = 0.02
FILE_RATE = 1.5e9
SLEEP_SECONDS = 2.0  # in which colocated servers fall asleep and wake again


@dataclass(frozen=True)
class StepSeconds:
    generation: float
    update: float
    publish: float
    total: float
    switch: float = 0.0  # between a colocated trainer's turn and the servers'
    evaluation: float = 0.0  # of one evaluation alone, which only some steps have, and `total` leaves out


def step_seconds(run: PlannedRun, update: float, offloaded_bytes: int) -> StepSeconds:
    """Puts a step together as its schedule does. A colocated rank moves `offloaded_bytes` to the host and back."""
    step, publish, switch = run.workload.step, 0.0, 0.0
    if step.syncs:
        publish = _sync_seconds(run)
        switch = SLEEP_SECONDS + 2 * offloaded_bytes / run.speeds.host if run.placement.sharing.colocated else 0.0
    if (steps := steps_in_play(run)) > 1:
        generation = (_play_seconds(run, steps) + update + publish) / steps - publish
    else:
        generation = step.rounds * _play_seconds(run, steps=1)
    total = work_seconds(run, generation, update) + publish + switch
    return StepSeconds(generation, update, publish, total, switch, evaluation_seconds(run))


def steps_in_play(run: PlannedRun) -> int:
    """Returns how many steps go round through play, update and sync at once, and share the servers' batches."""
    lags = run.placement.sharing.overlapped and run.workload.roles and run.workload.step.plays_ahead
    return run.rollout.max_staleness + 1 if lags else 1


def work_seconds(run: PlannedRun, generation: float, update: float) -> float:
    return max(generation, update) if run.placement.sharing.overlapped else generation + update


def evaluation_seconds(run: PlannedRun) -> float:
    """The sets are answered one after another, each by all the servers."""
    return sum(_role_seconds(run, answers, 1 / _servers(run, "solver")) for answers in run.workload.evaluation)


def added_by_evaluation(run: PlannedRun, generation: float) -> float:
    """Returns how much longer the servers take if an evaluation's answers join the batches of a step's generation."""
    share = 1 / _servers(run, "solver")
    in_full_batches = sum(_role_seconds(run, answers, share, has_company=True) for answers in run.workload.evaluation)
    return max(in_full_batches, evaluation_seconds(run) - generation)


def update_seconds(run: PlannedRun, recomputed: Sequence[Recomputation]) -> float:
    """Returns the time in which the trainer takes all of a step's samples through all its updates."""
    actor, objective, solutions = run.trainer.actor, run.trainer.actor.objective, run.workload.step.solutions
    if not run.workload.step.tokens.trained:
        return 0.0
    updates = objective.updates_per_step
    # Every row starts with its own copy of a query.
    own_tokens = run.workload.step.tokens.trained / updates / actor.parallel.data
    rows = max(1, math.ceil(own_tokens / max(actor.row_tokens - solutions.prefix_tokens, solutions.mean_tokens)))
    tokens = solutions.prefix_tokens + max(own_tokens / rows, solutions.mean_tokens)
    # Old log-probabilities take a forward pass for every update but the first, a KL penalty one for all, and the slow
    # copy two, since its rows hold a hint that is about as long as a solution.
    forward_passes = 1 + (updates - 1) / updates + objective.has_kl + 2 * objective.has_slow_copy

    stages = fullest_stages(run.trainer)
    row = max(row_seconds(run, stage, tokens, recomputed[stage], forward_passes) for stage in stages)
    optimizer = max(_optimizer_seconds(run, stage) for stage in stages)
    bubble = actor.parallel.pipeline - 1  # The pipeline fills and drains in every update.
    return updates * ((rows + bubble) * row + optimizer)


def row_flops(run: PlannedRun, stage: int, tokens: float, recomputed: Recomputation, forward_passes: float) -> float:
    """Returns the operations of a row's products and attention on one rank of a stage, with its backward pass."""
    architecture, solutions = run.trainer.architecture, run.workload.step.solutions
    passes = forward_passes + BACKWARD_PASSES
    keys = solutions.prefix_tokens + solutions.mean_tokens / 2
    layers = run.trainer.stage_ranges[stage]
    once, again = (token_products(architecture, own, keys) for own in (layers, layers[: recomputed.layers]))
    products = (passes * once + again) * tokens
    if stage == run.trainer.actor.parallel.pipeline - 1:
        logits = (tokens - solutions.prefix_tokens) * architecture.vocabulary
        products += (passes + recomputed.logits) * logits * architecture.hidden_size
    return 2 * products / run.trainer.actor.parallel.tensor


def row_seconds(run: PlannedRun, stage: int, tokens: float, recomputed: Recomputation, forward_passes: float) -> float:
    """Returns the time of a row's passes on a pipeline stage, with their collectives."""
    trainer, architecture, speeds = run.trainer, run.trainer.architecture, run.speeds
    arithmetic = row_flops(run, stage, tokens, recomputed, forward_passes) / speeds.products_in(trainer.actor.dtype)
    # Every pass reads the weights, and the backward pass adds to the gradients.
    elements = stage_elements(trainer, stage)
    weights = (forward_passes + BACKWARD_PASSES) * (elements.buffered + elements.frozen) * trainer.dtype_bytes
    memory = (weights + 2 * FLOAT32_BYTES * elements.buffered) / speeds.memory

    # Attention and a dense or shared MLP each gather and scatter the row. Tokens go to their experts and back.
    tensor, expert = trainer.actor.parallel.tensor, trainer.actor.parallel.expert
    blocks = 1 if architecture.experts and not architecture.features.shared_size else 2
    per_byte = 2 * blocks * (tensor - 1) / tensor / speeds.among(tensor)
    per_byte += 2 * architecture.active_experts / tensor * (expert - 1) / expert / speeds.among(expert)
    crossings = (forward_passes + 1) * trainer.stage_layers[stage] + recomputed.layers
    exchange = crossings * tokens * architecture.hidden_size * trainer.dtype_bytes * per_byte
    return max(arithmetic, memory) / TRAINING_EFFICIENCY + exchange


def _optimizer_seconds(run: PlannedRun, stage: int) -> float:
    """Returns the time to sum the gradients, to step, and to gather the new weights."""
    actor, speeds = run.trainer.actor, run.speeds
    elements = stage_elements(run.trainer, stage)
    sent = (elements.buffered - elements.optimized) * (FLOAT32_BYTES + run.trainer.dtype_bytes)
    seconds = sent / speeds.among(actor.parallel.tensor * actor.parallel.data)
    if actor.optimizer.offload:
        return seconds + elements.optimized * (2 * FLOAT32_BYTES / speeds.host + 1 / HOST_ADAM_RATE)
    return seconds + elements.optimized * ADAM_BYTES / speeds.memory


def _play_seconds(run: PlannedRun, steps: int) -> float:
    """Returns the time to play so many steps at once. Outputs that share a prefix stay on one server."""
    seconds = 0.0
    for role in run.workload.roles:
        prefixes = math.ceil(steps * run.workload.records * role.prefixes / _servers(run, role.role))
        seconds += _role_seconds(run, role, prefixes / role.prefixes)
    return seconds


def _servers(run: PlannedRun, role: str) -> int:
    model = run.models[-1] if role == "constructor" else run.models[0]
    return max(1, model.servers + len(model.given_urls))


def computed_prompt_tokens(run: PlannedRun, role: Generations) -> int:
    """Returns what the servers compute of one record's prompts. With the sampler's routes they share only blocks."""
    shared = role.prefix_tokens
    if run.config.actor.replays_sampler_routes(run.trainer.architecture.experts):
        shared = run.cache.in_whole_blocks(shared)
    return role.prefixes * shared + role.outputs * (role.prefix_tokens - shared + role.own_prompt_tokens)


def _role_seconds(run: PlannedRun, role: Generations, records: float, has_company: bool = False) -> float:
    """Returns a server's time for one role of so many records: its prompts, and then a step for each longest token.

    If other requests fill its batches, it returns only these outputs' share of the time.
    """
    outputs = records * role.outputs
    longest = role.length.longest
    unfinished = max(1.0, outputs * role.mean_tokens / longest)  # on average over those steps
    context = role.prefix_tokens + role.own_prompt_tokens + role.mean_tokens / 2
    batch: float = run.rollout.max_requests if has_company else min(unfinished, run.rollout.max_requests)
    # A prefix is cached once, but attention reads it for each sequence. A server without room is timed as if it had.
    if (cache := cache_bytes(run)) and servers_have_room(run):
        shared = run.cache.in_whole_blocks(role.prefix_tokens)
        prefix = shared * run.cache.full_token + run.cache.state  # A delta net's state is kept where prompts part.
        held = run.cache.held(context, shared) + prefix * role.prefixes / role.outputs
        batch = min(batch, max(1.0, cache / held))
    steps = longest * unfinished / batch  # Those that find no room wait for the others.
    prefill = _forward_seconds(run, records * computed_prompt_tokens(run, role))
    return prefill + steps * decoding_seconds(run, batch, context)


def decoding_seconds(run: PlannedRun, batch: float, context: float) -> float:
    """Returns the time in which each of `batch` sequences of `context` tokens gets one more.

    A pass that speculates computes every guess, and reads the cache once. Each accepted guess saves a pass.
    """
    attention = batch * run.cache.moved(context) / (DECODING_EFFICIENCY * run.speeds.memory)
    layer = LAYER_SECONDS + (ALL_REDUCE_SECONDS if run.rollout.tensor > 1 else 0)
    products = _forward_seconds(run, batch * (1 + run.speculative_tokens))
    one_pass = products + attention + run.trainer.architecture.layers * layer
    return (1 - run.accepted_share) * one_pass + batch * SEQUENCE_SECONDS


def _forward_seconds(run: PlannedRun, tokens: float) -> float:
    """Returns the time of a server's products for so many tokens at once, with every layer's two all-reduces.

    FP8 is taken to save only bytes, since its products' speed depends on the card and the kernel.
    """
    architecture, speeds, tensor = run.trainer.architecture, run.speeds, run.rollout.tensor
    counts = parameter_counts(architecture)
    served = served_bytes(architecture, run.trainer.actor.dtype, run.rollout.quantization)
    weights, products = served.total / tensor, counts.active / tensor
    if experts := architecture.experts:  # Only the experts that some token chose are read.
        active_share = architecture.active_experts / experts
        read = 1 - (1 - active_share) ** tokens
        if tensor > 1 and has_whole_experts(tensor, architecture, run.rollout):  # All wait for the busiest GPU.
            read = _largest_share(read, experts // tensor, tensor)
            products += (EXPERT_IMBALANCE - 1) * active_share * counts.in_experts / tensor
        weights -= (1 - read) * served.in_experts / tensor
    arithmetic = 2 * products * tokens / speeds.products_in(run.trainer.actor.dtype)
    sent = 2 * tokens * architecture.hidden_size * run.trainer.dtype_bytes * (tensor - 1) / tensor
    return (
        max(arithmetic, weights / (DECODING_EFFICIENCY * speeds.memory)) + 2 * architecture.layers * sent / speeds.link
    )


def _largest_share(chance: float, experts: int, gpus: int) -> float:
    """Returns about the largest share of its own experts that any GPU reads, if each is chosen by this chance."""
    deviation = math.sqrt(chance * (1 - chance) / experts)
    return min(1.0, chance + deviation * math.sqrt(2 * math.log(gpus)))


def _sync_seconds(run: PlannedRun) -> float:
    """Returns the time in which rank 0 gathers the weights and sends them to the servers."""
    ranks, server_gpus = run.models[0].ranks, run.gpus_of_each_side[1]
    if not server_gpus:
        return 0.0
    model_bytes = parameter_counts(run.trainer.architecture).total * run.trainer.dtype_bytes
    gathering = model_bytes / run.speeds.among(ranks) if ranks > 1 else 0.0
    rate = FILE_RATE if run.placement.sharing.transport == "files" else run.speeds.among(run.gpus)
    return run.trainer.architecture.layers * SYNC_LAYER_SECONDS + gathering + model_bytes / rate
