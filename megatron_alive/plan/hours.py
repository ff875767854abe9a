"""How long a step and a whole run take, by the user's measured rates or else by the model."""

import math
from dataclasses import dataclass

from megatron_alive.config.gpus import speeds_from
from megatron_alive.config.schema import Config
from megatron_alive.plan.gpus import DEFAULT_GPU
from megatron_alive.plan.workload import Tokens, evaluation_turns, evaluations
from megatron_alive.process.sharing import Sharing

# A run is expected to take between these multiples of its modelled time. The model leaves more out than it overstates.
FASTEST, SLOWEST = 0.7, 1.6


@dataclass(frozen=True)
class StepSeconds:
    generation: float
    update: float
    publish: float
    total: float
    switch: float = 0.0  # between a colocated trainer's turn and the servers'
    evaluation: float = 0.0  # of one evaluation, which only some steps have, and `total` leaves out


def overlaps(config: Config, sharing: Sharing) -> bool:
    """Returns whether generation hides the update, or the update generation. On shared GPUs each slows the other."""
    return bool(config.rollout.max_staleness) and not sharing.shared_gpus


def step_seconds(generation: float, update: float, publish: float, at_once: bool, switch: float = 0.0) -> StepSeconds:
    work = max(generation, update) if at_once else generation + update
    return StepSeconds(generation, update, publish, work + publish + switch, switch)


def hours_of(config: Config, tokens: Tokens, step: float, evaluation: float) -> float:
    """Returns the length of a run whose steps and evaluations take so many seconds each."""
    steps = run_steps(config, tokens)
    return (steps * step + evaluations(config, steps) * evaluation) / 3600


def _measured_evaluation(config: Config, tokens_per_second: float) -> float:
    return sum(turn.outputs * turn.mean_tokens for turn in evaluation_turns(config)) / tokens_per_second


def run_steps(config: Config, tokens: Tokens) -> int:
    if config.run.tokens and tokens.sampled:
        return min(config.run.steps, math.ceil(config.run.tokens / tokens.sampled))
    return config.run.steps


def measured_hours(config: Config, tokens: Tokens) -> float | None:
    """Returns the run's length, if the user has given both throughputs."""
    rates = config.plan
    if not (rates.sampled_tokens_per_second and rates.trained_tokens_per_second):
        return None
    generation = tokens.sampled / rates.sampled_tokens_per_second
    update = tokens.trained / rates.trained_tokens_per_second
    step = step_seconds(generation, update, 0.0, at_once=bool(config.rollout.max_staleness))
    return hours_of(config, tokens, step.total, _measured_evaluation(config, rates.sampled_tokens_per_second))


def hours_range(config: Config, tokens: Tokens, modelled: StepSeconds, sharing: Sharing) -> tuple[float, float]:
    """Returns the least and the most hours to expect. A measured rate takes the place of its part of the model."""
    rates = config.plan

    def hours(factor: float) -> float:
        generation, update = factor * modelled.generation, factor * modelled.update
        evaluation = factor * modelled.evaluation
        if rates.sampled_tokens_per_second:
            generation = tokens.sampled / rates.sampled_tokens_per_second
            evaluation = _measured_evaluation(config, rates.sampled_tokens_per_second)
        if rates.trained_tokens_per_second:
            update = tokens.trained / rates.trained_tokens_per_second
        step = step_seconds(
            generation, update, factor * modelled.publish, overlaps(config, sharing), factor * modelled.switch
        )
        return hours_of(config, tokens, step.total, evaluation)

    return hours(FASTEST), hours(SLOWEST)


def hours_basis(config: Config) -> str:
    """Returns what a range of hours rests on, as a sentence."""
    gpu = speeds_from(config.plan.gpu or DEFAULT_GPU)
    return (
        f"An estimate, not measured: {FASTEST:g} to {SLOWEST:g} times a model of the {gpu}'s arithmetic, bandwidth and "
        f"latency, with outputs at {config.plan.response_share:.0%} of their limits, and without start-up, "
        "checkpoints or calls to an API."
    )
