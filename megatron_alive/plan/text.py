"""Formats a plan as the text that `alive plan` prints."""

import textwrap

from megatron_alive.config.schema import Config
from megatron_alive.plan.estimate import Plan
from megatron_alive.plan.hours import StepSeconds, hours_basis, run_steps
from megatron_alive.plan.layers import LAYER_NAMES
from megatron_alive.plan.layouts import Layout
from megatron_alive.plan.recomputation import describe_recomputation
from megatron_alive.plan.search import Search
from megatron_alive.plan.trace import Trace
from megatron_alive.plan.turns import Phases
from megatron_alive.plan.workload import evaluations

LABEL_WIDTH = 20
PROSE_WIDTH = 96
RATES = ("sampled_tokens_per_second", "trained_tokens_per_second")
FOOTNOTE = "* An estimate, not checked on a GPU. `alive launch --smoke` measures memory and hours."


def describe(config: Config, plan: Plan, has_searched: bool = False) -> str:
    """Returns the plan in sections of labelled lines, and then whether it fits the GPU."""
    sections = {
        config.model.path: _model_rows(config, plan),
        f"The fullest trainer GPU, with {LAYER_NAMES[plan.layers]}": _trainer_rows(config, plan),
        "A server's GPU": _server_rows(plan),
        f"A step, with outputs at {config.plan.response_share:.0%} of their limits": _step_rows(plan),
        f"The run of {run_steps(config, plan.tokens):,} steps": _run_rows(config, plan),
    }
    if plan.phases:
        sections["The fullest GPU, in each phase of a step"] = _phase_rows(plan.phases)
    if plan.trace:
        title = f"One full row, traced on shapes alone for the {plan.trace.gpu}"
        sections[title] = _trace_rows(config, plan, plan.trace)
    lines = _section_lines(sections)
    if plan.gpu_bytes:
        verdict = "fits" if plan.fits else "does not fit"
        basis = "the trace and the headroom" if plan.trace else "these estimates"
        lines.append(f"By {basis} it {verdict} the {_gpu(config, plan.gpu_bytes)}.")
    lines += plan.shortfalls
    if plan.shortfalls and not has_searched:
        lines.append("With `--gpus N`, `alive plan` finds the layouts that fit N GPUs.")
    return "\n".join([*lines, FOOTNOTE])


def describe_search(config: Config, search: Search) -> str:
    """Returns the layouts that fit, each with its settings on one line, or else what would fit."""
    plan = search.plan
    assert plan.gpu_bytes
    hardware = f"{search.gpus} × {_gpu(config, plan.gpu_bytes)}"
    if search.gpus > config.plan.gpus_per_node:
        hardware += f", {config.plan.gpus_per_node} to a node"
    if config.plan.host_memory_gb:
        hardware += f", with {config.plan.host_memory_gb:,.0f} GB of host memory a node"
    if not search.layouts:
        return "\n".join([f"No layout of {config.model.path} fits {hardware}.", *search.would_fit])

    lines = [f"Layouts of {config.model.path} that fit {hardware}, fastest first", ""]
    steps = run_steps(config, plan.tokens)
    sections = {
        f"{number}. {_division(layout)}": _layout_rows(layout, steps) for number, layout in enumerate(search.layouts, 1)
    }
    lines += _section_lines(sections)
    lines.append("Add a layout's settings after your own, for `alive plan`, `alive train` or `alive launch`.")
    lines.append(f"The figures are for {LAYER_NAMES[plan.layers]}.")
    if not config.plan.host_memory_gb:
        lines.append("Host memory was not checked. Give a node's with --host-memory.")
    return "\n".join([*lines, *textwrap.wrap(f"* {hours_basis(config)}", PROSE_WIDTH + LABEL_WIDTH)])


def _section_lines(sections: dict[str, dict[str, str]]) -> list[str]:
    lines = []
    for title, rows in sections.items():
        lines.append(title)
        for name, value in rows.items():
            lines.append(textwrap.indent(f"{name:{LABEL_WIDTH}}" + value.replace("\n", "\n" + " " * LABEL_WIDTH), "  "))
        lines.append("")
    return lines


def _gpu(config: Config, gpu_bytes: int) -> str:
    name = config.plan.gpu or ""
    is_only_a_size = name[0].isdigit()
    return f"GPU of {_size(gpu_bytes)}" if is_only_a_size else f"{name} ({_size(gpu_bytes)})"


def _division(layout: Layout) -> str:
    if not layout.server_gpus:
        return f"{layout.trainer_gpus} GPU(s) train"
    if layout.gpus == 1:
        return "1 GPU trains and generates"
    if layout.colocated:
        return f"{layout.gpus} GPUs in turns: {layout.trainer_gpus} train, and then {layout.server_gpus} generate"
    if layout.shared_gpus:
        return f"{layout.gpus} shared GPUs: {layout.trainer_gpus} train and {layout.server_gpus} generate"
    return f"{layout.gpus} GPUs: {layout.trainer_gpus} train and {layout.server_gpus} generate"


def _layout_rows(layout: Layout, steps: int) -> dict[str, str]:
    return {
        "a step *": _step_time(layout.step_seconds),
        "hours *": f"{_hours_range(layout.hours_range)} for {steps:,} steps",
        "memory *": f"{_size(layout.rank_bytes)} on the fullest rank, {_size(layout.node_host_bytes)} on a node's host",
        "settings": " ".join(layout.settings),
    }


def _step_time(seconds: StepSeconds) -> str:
    switch = f", changing turns {seconds.switch:,.1f}" if seconds.switch else ""
    return (
        f"{seconds.total:,.1f} s: generation {seconds.generation:,.1f}, update {seconds.update:,.1f}, "
        f"weight sync {seconds.publish:,.1f}{switch}"
    )


def _hours_range(hours: tuple[float, float]) -> str:
    least, most = hours
    if least >= 10:
        return f"{least:,.0f} to {most:,.0f}"
    return f"{least:.2g} to {most:,.0f}" if most >= 10 else f"{least:.2g} to {most:.2g}"


def _model_rows(config: Config, plan: Plan) -> dict[str, str]:
    parallel, rollout = config.parallel, config.rollout
    layout = f"TP {parallel.tensor} × PP {parallel.pipeline} × DP {parallel.data}, EP {parallel.expert}"
    servers = f"{plan.server_gpus // rollout.tensor} × TP {rollout.tensor}"
    if rollout.colocate:
        servers += " on the same, in turns"
    elif rollout.shared_gpus:
        servers += " on the same"
    else:
        servers = f"{plan.server_gpus} GPU(s): {servers}"
    return {
        "parameters": f"{plan.parameters:,} ({plan.active_parameters:,} active)",
        "trainer": f"{plan.trainer_gpus} GPU(s): {layout}",
        "servers": servers,
    }


def _trainer_rows(config: Config, plan: Plan) -> dict[str, str]:
    fullest = max(plan.stages, key=lambda stage: stage.gpu)
    node_ranks = min(config.plan.gpus_per_node, plan.trainer_gpus)
    node = f"{_size(plan.node_host_bytes)} for a node with {node_ranks}"
    return {
        "weights": _size(fullest.weights),
        "gradients": _size(fullest.gradients),
        "optimizer": _size(fullest.optimizer),
        "activations *": f"{_size(fullest.activations)}, recomputing {describe_recomputation(plan.recomputed)}",
        "headroom *": f"{_size(fullest.headroom)}, for CUDA, NCCL, uneven routing and the weight sync",
        "total *": _size(fullest.gpu),
        "host memory *": f"{_size(plan.rank_host_bytes)} a rank, {node}",
    }


def _phase_rows(phases: Phases) -> dict[str, str]:
    weights = "stay on the GPU" if phases.weights_stay else "wait on the host"
    return {
        "generation *": f"{_size(phases.generation)}; the trainer's weights {weights}",
        "update *": _size(phases.update),
        "weight sync *": _size(phases.publish),
    }


def _server_rows(plan: Plan) -> dict[str, str]:
    cache = "name a GPU with --gpu"
    if plan.server_cache is not None:
        cache = f"{_size(plan.server_cache)}, {plan.server_cache_tokens:,} tokens"
    return {"weights": _size(plan.server_weights), "cache *": cache}


def _step_rows(plan: Plan) -> dict[str, str]:
    tokens = plan.tokens
    return {
        "generations": f"{tokens.generations:,}",
        "sampled tokens *": f"{tokens.sampled:,}",
        "trained tokens *": f"{tokens.trained:,} ({tokens.trained_unshared:,} without shared prefixes)",
        "longest sequence *": f"{plan.longest_sequence:,}",
        "modelled time *": _step_time(plan.step_seconds),
    }


def _run_rows(config: Config, plan: Plan) -> dict[str, str]:
    disk, scored = plan.disk, evaluations(config, run_steps(config, plan.tokens))
    teacher_calls = f"up to {plan.teacher_calls:,}"
    if not config.teacher.model:
        teacher_calls += ", if a teacher is set"
    return {
        "disk": f"{_size(disk.total)}: checkpoints {_size(disk.checkpoints)} ({_size(disk.one_checkpoint)} each), "
        f"snapshots {_size(disk.snapshots)}, export {_size(disk.export)}, best {_size(disk.best)}, "
        f"records * {_size(disk.records)}",
        "evaluations *": f"{scored:,} of {plan.step_seconds.evaluation:,.0f} s each" if scored else "none",
        "teacher's calls": teacher_calls,
        "hours *": _hours(config, plan),
    }


def _hours(config: Config, plan: Plan) -> str:
    if plan.hours_range is None:
        return f"{plan.hours:,.1f}"
    missing = " and ".join(f"plan.{rate}" for rate in RATES if not getattr(config.plan, rate))
    note = f"{plan.hours_basis} For one figure, measure and set {missing}."
    return "\n".join([_hours_range(plan.hours_range), *textwrap.wrap(note, PROSE_WIDTH)])


def _trace_rows(config: Config, plan: Plan, trace: Trace) -> dict[str, str]:
    update = f"{trace.update_seconds:.2f} s, to sum the gradients and step"
    if config.optimizer.offload:
        update += ", without Adam's own time on the host"
    kernels = trace.kernels
    if trace.layers != plan.layers:
        kernels += "\nThe run's are Transformer Engine's, whose Python is not here. `make setup` fetches it."
    return {
        "kernels": kernels,
        "rank": f"the first of pipeline stage {trace.stage + 1} of {config.parallel.pipeline}",
        "peak memory": f"{_size(trace.peak_bytes)}, with the weights and optimizer",
        "work": f"{trace.tokens:,} tokens, {trace.flops / 1e12:,.1f} TFLOP, {trace.launches:,} launches, "
        f"{trace.host_syncs:,} host synchronisations",
        "time *": f"{trace.seconds:.2f} s ({trace.tokens / trace.seconds:,.0f} tokens/s), and "
        f"{trace.exchange_seconds:.2f} s in collectives",
        "once an update *": update,
    }


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 or not count else f"{count / 1e6:.1f} MB"
