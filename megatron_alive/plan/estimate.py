"""Works out what `alive plan` reports: a run's GPUs, memory, tokens, disk and hours."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from megatron_alive.actor.messages import Recomputation
from megatron_alive.base.errors import UserError, collecting
from megatron_alive.config.gpus import find_card
from megatron_alive.config.layout import model_problems
from megatron_alive.config.schema import Config
from megatron_alive.models.architecture import Architecture
from megatron_alive.plan import fit, turns
from megatron_alive.plan.disk import DiskNeeds, disk_needs
from megatron_alive.plan.gpus import DEFAULT_GPU, speeds
from megatron_alive.plan.hours import StepSeconds, hours_basis, hours_range, measured_hours
from megatron_alive.plan.layers import Layers, planned_layers
from megatron_alive.plan.memory import RankMemory, largest_rank, parameter_counts, rank_memory, server_memory
from megatron_alive.plan.recomputation import planned_recomputation
from megatron_alive.plan.shipped_models import planned_architecture
from megatron_alive.plan.step_time import modelled_step
from megatron_alive.plan.trace import Trace, trace_fullest
from megatron_alive.plan.update_time import update_seconds
from megatron_alive.plan.workload import Tokens, step_workload
from megatron_alive.process.sharing import decide_sharing
from megatron_alive.selfplay.lengths import context_problems, longest_sequences, rough_template_tokens


@dataclass(frozen=True)
class Plan:
    """The fields are the keys of `alive plan --json`. Sizes are in bytes, and None means that a setting is missing."""

    parameters: int
    active_parameters: int
    trainer_gpus: int
    server_gpus: int
    longest_sequence: int
    layers: Layers  # those that the estimates are for
    stages: list[RankMemory]
    recomputed: list[Recomputation]  # by stage
    phases: turns.Phases | None  # with `rollout.colocate`
    rank_host_bytes: int
    node_host_bytes: int
    server_weights: int
    server_cache: int | None
    server_cache_tokens: int | None
    tokens: Tokens
    disk: DiskNeeds
    teacher_calls: int  # at most; without a teacher, what a warm-up would make
    gpu_bytes: int | None
    shortfalls: list[str]
    fits: bool | None
    step_seconds: StepSeconds  # modelled
    hours: float | None  # by the two measured rates
    hours_range: tuple[float, float] | None  # by the model, unless both rates are given
    hours_basis: str | None
    trace: Trace | None


def make_plan(config: Config, known_problems: Sequence[str] = (), traced: bool = False) -> Plan:
    """Returns the plan, or raises one UserError with `known_problems` and all the others that it finds."""
    architecture = checked_architecture(config, known_problems)
    sharing = decide_sharing(config, on_gpu=True)
    workload = step_workload(config)
    longest_sequence = workload.longest_sequence

    recomputed = [planned_recomputation(config, architecture, stage) for stage in range(config.parallel.pipeline)]
    stages = [rank_memory(config, architecture, stage, longest_sequence, own) for stage, own in enumerate(recomputed)]
    largest = largest_rank(stages)
    trace = _trace(config, stages, longest_sequence) if traced else None
    server = server_memory(config, architecture)
    trainer_gpus, server_gpus = fit.gpus_of_each_side(config, sharing)
    rank_host_bytes = max(fit.rank_host_bytes(config, architecture, sharing, stage) for stage in stages)
    host_bytes = fit.node_host_bytes(config, sharing, rank_host_bytes)

    gpu_bytes = find_card(config.plan.gpu).bytes if config.plan.gpu else None
    cache_bytes = cache_tokens = phases = None
    usable_cache = math.inf  # A server that has no room is timed as if it had.
    shortfalls: list[str] = []
    if gpu_bytes:
        if sharing.colocated:
            phases = turns.phases(config, architecture, sharing, largest, _rank_bytes(config, stages, trace), gpu_bytes)
            excess: float = phases.update - gpu_bytes
            shortfalls += fit.turn_shortfalls(phases, gpu_bytes)
        else:
            trainers, servers = fit.models_on_a_gpu(config, sharing)
            excess = (
                trainers * _rank_bytes(config, stages, trace) + servers * sharing.server_memory * gpu_bytes - gpu_bytes
            )
        if excess > 0:
            shortfalls.append(fit.trainer_shortfall(config, architecture, sharing, longest_sequence, excess))
        cache_bytes = fit.cache_bytes(config, architecture, sharing, gpu_bytes)
        cache_tokens = cache_bytes // server.token
        if cache_tokens >= fit.server_context(architecture, longest_sequence):
            usable_cache = cache_tokens
        elif server_gpus:
            shortfalls.append(fit.server_shortfall(config, architecture, sharing))
    if host_bytes > fit.host_limit(config):
        shortfalls.append(fit.host_shortfall(config, host_bytes))

    gpu = speeds(config.plan.gpu or DEFAULT_GPU, config.plan.gpus_per_node)
    seconds = modelled_step(
        config,
        architecture,
        workload,
        sharing,
        cache_tokens=usable_cache,
        gpus=max(trainer_gpus, server_gpus) if sharing.shared_gpus else trainer_gpus + server_gpus,
        update=update_seconds(config, architecture, workload, gpu),
        switch=turns.switch_seconds(largest, bool(phases and phases.weights_stay), gpu) if sharing.colocated else 0.0,
    )
    hours = measured_hours(config, workload.tokens)
    return Plan(
        parameters=parameter_counts(architecture).total,
        active_parameters=parameter_counts(architecture).active,
        trainer_gpus=trainer_gpus,
        server_gpus=server_gpus,
        longest_sequence=longest_sequence,
        layers=planned_layers(config),
        stages=stages,
        recomputed=recomputed,
        phases=phases,
        rank_host_bytes=rank_host_bytes,
        node_host_bytes=host_bytes,
        server_weights=server.weights,
        server_cache=cache_bytes,
        server_cache_tokens=cache_tokens,
        tokens=workload.tokens,
        disk=disk_needs(config, architecture),
        teacher_calls=_teacher_calls(config),
        gpu_bytes=gpu_bytes,
        shortfalls=shortfalls,
        fits=not shortfalls if gpu_bytes or shortfalls else None,
        step_seconds=seconds,
        hours=hours,
        hours_range=hours_range(config, workload.tokens, seconds, sharing) if hours is None else None,
        hours_basis=_basis(config) if hours is None else None,
        trace=trace,
    )


def checked_architecture(config: Config, known_problems: Sequence[str]) -> Architecture:
    """Returns the model's architecture, or raises with `known_problems` and all that is wrong with the layout."""
    problems = list(known_problems)
    with collecting(problems):
        decide_sharing(config, on_gpu=True)
    with collecting(problems):
        if config.model.path:
            architecture = planned_architecture(config.model.path)
            problems += model_problems(config, architecture)
            if not config.run.replay:
                prompts, document_tokens = config.prompts, config.data.max_tokens
                longest = longest_sequences(prompts, document_tokens, rough_template_tokens(prompts))
                problems += context_problems(prompts, document_tokens, longest, architecture.context)
    if problems:
        raise UserError(*problems)
    return architecture


def _basis(config: Config) -> str:
    if config.plan.sampled_tokens_per_second:
        return f"{hours_basis(config)} Generation is by your measured rate."
    if config.plan.trained_tokens_per_second:
        return f"{hours_basis(config)} The update is by your measured rate."
    return hours_basis(config)


def _trace(config: Config, stages: list[RankMemory], longest_sequence: int) -> Trace:
    """Traces the stage that is fullest by the estimate, and also the last one, which alone has the loss."""
    fullest = max(range(len(stages)), key=lambda stage: stages[stage].gpu)
    last = len(stages) - 1
    return trace_fullest(config, config.model.path, {fullest, last}, max(config.actor.row_tokens, longest_sequence))


def _rank_bytes(config: Config, stages: list[RankMemory], trace: Trace | None) -> int:
    """Returns the GPU memory of the fullest rank. A trace covers only the update, so weight sync is counted apart."""
    estimated = max(stage.gpu for stage in stages)
    if trace is None:
        return estimated
    traced = max(trace.peak_bytes + stages[trace.stage].headroom, stages[0].while_publishing)
    # A trace of other layers than the run's cannot show that it needs less than the estimate.
    return traced if trace.layers == planned_layers(config) else max(traced, estimated)


def _teacher_calls(config: Config) -> int:
    selfplay, teacher = config.selfplay, config.teacher
    if selfplay.reviewer == "teacher":
        steps = config.run.steps
    elif selfplay.reviewer == "policy":
        steps = min(teacher.warmup_steps, config.run.steps)
    else:
        return 0
    reviews = selfplay.documents_per_step * selfplay.tasks_per_document * selfplay.solutions_per_task
    if teacher.reviews_per_step:
        reviews = min(reviews, teacher.reviews_per_step)
    return reviews * steps
