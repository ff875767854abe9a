"""Puts the modelled times of a step together, as its schedule does."""

from dataclasses import replace

from megatron_alive.config.schema import Config
from megatron_alive.models.architecture import Architecture
from megatron_alive.plan.gpus import DEFAULT_GPU, speeds
from megatron_alive.plan.hours import StepSeconds, overlaps, step_seconds
from megatron_alive.plan.rollout_time import (
    evaluation_seconds,
    generation_seconds,
    lagging_generation_seconds,
    sync_seconds,
)
from megatron_alive.plan.workload import Workload
from megatron_alive.process.sharing import Sharing


def modelled_step(
    config: Config,
    architecture: Architecture,
    workload: Workload,
    sharing: Sharing,
    *,
    cache_tokens: float,
    gpus: int,
    update: float,
    switch: float,
) -> StepSeconds:
    """`cache_tokens` is the size of a server's KV cache, and `gpus` the number in the whole run."""
    gpu = speeds(config.plan.gpu or DEFAULT_GPU, config.plan.gpus_per_node)
    publish = sync_seconds(config, architecture, gpu, sharing, gpus)
    if overlaps(config, sharing):
        generation = lagging_generation_seconds(config, architecture, workload, gpu, cache_tokens, update, publish)
    else:
        generation = generation_seconds(config, architecture, workload, gpu, cache_tokens)
    step = step_seconds(generation, update, publish, overlaps(config, sharing), switch)
    return replace(step, evaluation=evaluation_seconds(config, architecture, gpu, cache_tokens))
