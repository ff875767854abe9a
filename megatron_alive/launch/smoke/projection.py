"""Projects the real run's hours from a smoke test's few steps."""

from collections import Counter
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from megatron_alive.config.schema import Config, RunConfig
from megatron_alive.config.variants import Phases, resolve
from megatron_alive.plan.workload import Workload, run_workload
from megatron_alive.records.failures import Lines

# Steps are of one kind if both or neither belong to the warm-up, and they train the same terms.
Kind = tuple[bool, frozenset[str]]


@dataclass(frozen=True)
class Projection:
    warmup_steps: int
    selfplay_steps: int
    # All in hours:
    warmup: float
    selfplay: float
    saves: float
    evaluations: float

    @property
    def hours(self) -> float:
        return self.warmup + self.selfplay + self.saves + self.evaluations

    def describe(self, gpus: int) -> str:
        parts = [f"{self.warmup:,.1f} for {self.warmup_steps:,} steps of warm-up"] if self.warmup_steps else []
        parts += [f"{self.selfplay:,.1f} for {self.selfplay_steps:,} steps of self-play"]
        parts += [f"{self.saves:,.1f} for saves", f"{self.evaluations:,.1f} for evaluations"]
        price = f", {gpus * self.hours:,.0f} GPU-hours on {gpus} GPU(s)" if gpus else ""
        return f"an estimated {self.hours:,.1f} hours{price}: {', '.join(parts)}"


def project(config: Config, rehearsed: Phases, metrics: Lines, save_seconds: float) -> Projection:
    """Gives each of the real run's steps the time of the rehearsal's steps of its kind."""
    # The first step and the resumed one include compiling, so they count only for a kind that has no other.
    warm, lags = metrics[1:-1], config.rollout.max_staleness > 0
    measured: dict[Kind, list[float]] = {}
    for step in metrics:
        kind = _kind(rehearsed, step["step"])
        if step in warm or kind not in (_kind(rehearsed, own["step"]) for own in warm):
            measured.setdefault(kind, []).append(_steady_seconds(step, lags))
    phases, workload, steps = resolve(config).phases, run_workload(config), _steps(config.run, metrics)
    seconds = {True: 0.0, False: 0.0}  # by whether they are the warm-up's
    for kind, count in Counter(_kind(phases, step) for step in range(1, steps + 1)).items():
        is_warmup, _ = kind
        seconds[is_warmup] += count * fmean(measured.get(kind, [metrics[-1]["seconds/step"]]))  # A replay may be short.

    checkpoint = config.checkpoint
    saves_by_steps = steps // checkpoint.every if checkpoint.every else 0
    saves_by_time = sum(seconds.values()) // (60 * checkpoint.minutes) if checkpoint.minutes else 0
    in_warmup = min(steps, phases.warmup_steps)
    return Projection(
        warmup_steps=in_warmup,
        selfplay_steps=steps - in_warmup,
        warmup=seconds[True] / 3600,
        selfplay=seconds[False] / 3600,
        saves=_saving_seconds(max(saves_by_steps, saves_by_time), save_seconds, metrics, lags) / 3600,
        evaluations=workload.evaluations(steps) * _evaluation_seconds(workload, metrics[-1]) / 3600,
    )


def _kind(phases: Phases, step: int) -> Kind:
    return step <= phases.warmup_steps, phases.at(step).terms


def _steady_seconds(step: dict[str, Any], lags: bool) -> float:
    """In a run that lags, generation overlaps the update. Its first and last steps do not show that."""
    if lags and "seconds/selfplay" in step:
        return float(max(step["seconds/selfplay"], step["seconds/update"]) + step["seconds/publish"])
    return float(step["seconds/step"])


def _saving_seconds(saves: float, seconds: float, metrics: Lines, lags: bool) -> float:
    """Every save but the last goes on while the trainer would wait for the servers."""
    generation = min(step.get("seconds/selfplay", 0.0) for step in metrics)
    idle = max(0.0, generation - max(step.get("seconds/update", 0.0) for step in metrics)) if lags else generation
    return float((saves - 1) * max(0.0, seconds - idle) + seconds) if saves else 0.0


def _steps(run: RunConfig, metrics: Lines) -> int:
    tokens = fmean(step.get("tokens/generated", 0) for step in metrics)
    if run.tokens and tokens:
        return min(run.steps, max(1, round(run.tokens / tokens)))
    return run.steps


def _evaluation_seconds(workload: Workload, step: dict[str, Any]) -> float:
    """Takes answers to be as long as this step's solutions, and to be generated as fast."""
    if not (step.get("tokens/generated") and step.get("length/solver")):
        return 0.0
    tokens = sum(turn.outputs * min(turn.length.limit, step["length/solver"]) for turn in workload.evaluation)
    return float(tokens * step["seconds/selfplay"] / step["tokens/generated"])
