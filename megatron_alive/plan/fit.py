"""What the trainer and the servers together take of a GPU and of a node, and what would help if that is too much."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from megatron_alive.config.layout import server_problems, valid_layouts
from megatron_alive.config.schema import LoraConfig
from megatron_alive.config.variants import RunModel
from megatron_alive.plan.memory import RESERVE, RankMemory, fixed_recomputation, rank_memory, server_weights
from megatron_alive.plan.run import PlannedRun, TrainerSetup
from megatron_alive.process.placement import COLOCATED_SERVER_MEMORY, OWN_SERVER_MEMORY, place

# A server's own activations and CUDA graphs.
SERVER_WORKSPACE = 2 * 10**9
# What a server holds on each GPU beyond its share: vLLM's budget leaves out its CUDA context and NCCL.
UNBUDGETED_SERVER_BYTES = 10**9
# What a sleeping server keeps on each GPU: its CUDA context and graphs.
SLEEPING_SERVER_BYTES = 2 * 10**9
# A vLLM worker's Python and libraries on the host, with its share of the server's front end.
SERVER_WORKER_HOST_BYTES = 4 * 10**9
ADVISED_RANK = 32
LORA_REMEDY = f"train only adapters, as with lora.rank={ADVISED_RANK}"


@dataclass(frozen=True)
class Phases:
    """The bytes on the fullest GPU in each phase of a colocated step."""

    generation: int
    publish: int
    update: int
    weights_stay: bool  # on the GPU during generation


@dataclass(frozen=True)
class Usage:
    """A run's bytes on its fullest GPU, and on the host of its first node."""

    update: int
    phases: Phases | None  # if it is colocated, and the GPU is known
    offloaded: int  # what a rank moves to the host for the servers' turn
    rank_host: int
    node_host: int


def usage_of(run: PlannedRun, stages: Sequence[RankMemory], rank_bytes: float) -> Usage:
    """`rank_bytes` is what the fullest rank takes at the peak of an update."""
    placement = run.placement
    update, phases, offloaded = round(rank_bytes), None, 0
    rank_host = max(stage.host for stage in stages)
    if placement.sharing.colocated:
        servers, trainers = len(run.models), _trainers(run.models)
        served = server_weights(run)
        weights, optimizer = max(stage.weights for stage in stages), max(stage.optimizer for stage in stages)
        update += beside_an_update(run.trainer, run.models)
        # A rank's weights go to the host at least while a server starts, and a frozen model's wait there.
        rank_host = max(stage.host + stage.weights + stage.optimizer for stage in stages)
        rank_host += (servers - trainers) * served
        offloaded = optimizer + weights
        if gpu_bytes := run.gpu_bytes:
            generation = round(servers * placement.sharing.server_memory * gpu_bytes) + _beside_the_servers(run)
            publish = trainers * (weights + _offloaded_rank(run.trainer)) + servers * (served + SERVER_WORKSPACE)
            weights_stay = trainers == 1 and generation + weights <= gpu_bytes  # A run measures this.
            if weights_stay:
                generation, offloaded = generation + weights, optimizer
            phases = Phases(generation, publish + stages[0].publishing, update, weights_stay)
    node_host = placement.count("trainer", 0) * rank_host + placement.count("server", 0) * SERVER_WORKER_HOST_BYTES
    return Usage(update, phases, offloaded, rank_host, node_host)


def beside_an_update(trainer: TrainerSetup, in_turns: Sequence[RunModel]) -> int:
    """Returns the bytes that stay on a GPU while one of these models' trainers has its turn."""
    if not in_turns:
        return 0
    other_trainers = _trainers(in_turns) - 1
    return trainer.bucket_bytes + len(in_turns) * SLEEPING_SERVER_BYTES + other_trainers * _offloaded_rank(trainer)


def largest_server_share(run: PlannedRun, gpu_bytes: int) -> float:
    """Returns the `rollout.memory_share` that leaves the offloaded ranks what they still hold."""
    share = min(COLOCATED_SERVER_MEMORY, 1 - _beside_the_servers(run) / gpu_bytes)
    return math.floor(round(100 * share / len(run.models), 6)) / 100


def _beside_the_servers(run: PlannedRun) -> int:
    return _trainers(run.models) * _offloaded_rank(run.trainer) + len(run.models) * UNBUDGETED_SERVER_BYTES


def _offloaded_rank(trainer: TrainerSetup) -> int:
    """Returns what a rank keeps on its GPU once it has offloaded all that it can."""
    return RESERVE + trainer.bucket_bytes


def _trainers(models: Sequence[RunModel]) -> int:
    return sum(model.trains for model in models)


def cache_bytes(run: PlannedRun) -> int | None:
    """Returns the size of the KV cache on each of a server's GPUs, if the GPU is known."""
    if run.gpu_bytes is None:
        return None
    allowed = int(run.gpu_bytes * run.placement.sharing.server_memory)
    return max(0, allowed - server_weights(run) - SERVER_WORKSPACE)


def servers_have_room(run: PlannedRun) -> bool:
    """Tells whether the cache holds the context that a run asks of its servers, without which vLLM does not start."""
    cache = cache_bytes(run)
    context = min(run.trainer.architecture.context, 2 * run.trainer.longest_sequence)
    return cache is None or cache >= max(run.cache.held_as_prompt(context), _blocks_for_requests(run))


def _blocks_for_requests(run: PlannedRun) -> int:
    """Returns the least cache with which vLLM makes the CUDA graphs of a model with delta nets: a block a request."""
    return run.rollout.max_requests * run.cache.block_tokens * run.cache.full_token if run.cache.state else 0


def excesses(run: PlannedRun, usage: Usage) -> dict[str, float]:
    """Returns the bytes by which each part of `usage` that does not fit is too large."""
    needs = {"update": usage.update}
    if usage.phases:
        needs |= {"publish": usage.phases.publish, "generation": usage.phases.generation}
    gpu_bytes = run.gpu_bytes or math.inf
    excess = {part: size - gpu_bytes for part, size in needs.items()}
    excess["host"] = usage.node_host - (run.hardware.host_memory_gb or math.inf) * 10**9
    return {part: size for part, size in excess.items() if size > 0}


def shortfalls(run: PlannedRun, usage: Usage) -> Iterator[str]:
    """Yields a sentence on each thing that does not fit, with the changes that would help."""
    excess = {part: f"{size / 1e9:.1f} GB" for part, size in excesses(run, usage).items()}
    if "publish" in excess:
        yield (
            f"In a weight sync, the trainer's and the servers' weights need {excess['publish']} more on a GPU. "
            "Spread either side over more GPUs."
        )
    if "generation" in excess:
        yield f"The servers leave the offloaded trainer {excess['generation']} too little. Lower rollout.memory_share."
    if "update" in excess:
        yield f"The trainer needs {excess['update']} more on a GPU. {_advice(_trainer_remedies(run))}"
    if run.gpus_of_each_side[1] and not servers_have_room(run):
        yield f"A server has no room for its longest sequence. {_advice(_server_remedies(run))}"
    if "host" in excess:
        yield (
            f"A node needs {usage.node_host / 1e9:,.0f} GB of host memory, but has "
            f"{run.hardware.host_memory_gb:,.0f} GB. {_advice(_host_remedies(run))}"
        )


def _trainer_remedies(run: PlannedRun) -> Iterator[str]:
    """Yields the changes that save GPU memory, except those that are made already or that the model does not allow."""
    actor, architecture = run.trainer.actor, run.trainer.architecture
    if actor.parallel.pipeline < architecture.layers:
        yield "raise parallel.pipeline"
    if actor.parallel.expert < architecture.experts:
        yield "raise parallel.expert"
    possible = valid_layouts(architecture.heads, architecture)
    if any(actor.parallel.tensor < layout.tensor <= run.hardware.gpus_per_node for layout in possible):
        yield "raise parallel.tensor"
    if not actor.recompute:
        yield "set actor.recompute=true"
    if not actor.optimizer.offload and "host" not in _excesses_of(_with_offload(run, True)):
        yield "set optimizer.offload=true"
    if not actor.lora and not _excesses_of(_with_lora(run)):
        yield LORA_REMEDY
    if actor.row_tokens > run.trainer.longest_sequence:
        yield "lower actor.row_tokens"
    if run.placement.sharing.colocated:
        yield "give the servers GPUs of their own"


def _server_remedies(run: PlannedRun) -> Iterator[str]:
    sharing = run.placement.sharing
    larger = range(run.rollout.tensor + 1, run.hardware.gpus_per_node + 1)
    if any(not any(server_problems(tensor, run.trainer.architecture, run.rollout)) for tensor in larger):
        yield "raise rollout.tensor"
    if sharing.server_memory < (COLOCATED_SERVER_MEMORY / len(run.models) if sharing.colocated else OWN_SERVER_MEMORY):
        yield "raise rollout.memory_share"
    if _blocks_for_requests(run) > (cache_bytes(run) or 0) > 0:
        yield "lower rollout.max_requests"


def _host_remedies(run: PlannedRun) -> Iterator[str]:
    """Yields the changes with which the whole run would fit, and then more hardware."""
    actor, sharing = run.trainer.actor, run.placement.sharing
    without_kl = actor.objective.model_copy(update={"constructor_kl": 0, "solver_kl": 0})
    apart = place(run.models, run.rollout, run.hardware.gpus_per_node, replace(sharing, colocated=False))
    changes = {
        "keep the optimizer on the GPUs": _with_offload(run, False),
        "give the servers GPUs of their own": replace(run, placement=apart),
        "drop the KL penalty, whose starting weights stay on the host": _with_actor(run, objective=without_kl),
        LORA_REMEDY: _with_lora(run),
    }
    yield from (remedy for remedy, changed in changes.items() if not _excesses_of(changed))
    if actor.optimizer.offload or sharing.colocated:
        yield "spread the trainer over more nodes"
    yield "use nodes with more memory"


def _with_actor(run: PlannedRun, **changes: Any) -> PlannedRun:
    return replace(run, trainer=replace(run.trainer, actor=replace(run.trainer.actor, **changes)))


def _with_offload(run: PlannedRun, offload: bool) -> PlannedRun:
    return _with_actor(run, optimizer=run.trainer.actor.optimizer.model_copy(update={"offload": offload}))


def _with_lora(run: PlannedRun) -> PlannedRun:
    return _with_actor(run, lora=run.trainer.actor.lora or LoraConfig(rank=ADVISED_RANK).adapters)


def _excesses_of(run: PlannedRun) -> dict[str, float]:
    """Returns what would not fit, if the run recomputes all that its settings allow."""
    trainer = run.trainer
    stages = [rank_memory(trainer, stage, own) for stage, own in enumerate(fixed_recomputation(trainer))]
    return excesses(run, usage_of(run, stages, max(stage.gpu for stage in stages)))


def _advice(remedies: Iterator[str]) -> str:
    *others, last = list(remedies) or ["use GPUs with more memory"]
    sentence = f"{', '.join(others)}, or {last}" if others else last
    return f"{sentence[0].upper()}{sentence[1:]}."
