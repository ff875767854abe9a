"""The smoke test of `alive launch --smoke`: one step, a save, a fresh start from that save, and a second step."""

import shutil
from typing import Any

from megatron_alive.base.terminal import say
from megatron_alive.checkpoint.manifest import read_manifest
from megatron_alive.config.run_models import run_models
from megatron_alive.config.schema import CheckpointConfig, Config
from megatron_alive.records.folder import RunFolder

HELD_OUT_DOCUMENTS = 8


def phases(config: Config) -> list[Config]:
    """Returns the configs of two runs in the same folder: one that stops after step 1, and one that resumes it."""
    config = config.changed("checkpoint", every=1, keep=1, snapshot_every=0)
    # The warm-up gets one step at most, so that the second step is self-play.
    config = config.changed("teacher", warmup_steps=min(1, config.teacher.warmup_steps))
    if config.objective.turns:  # Each model gets one of the two steps.
        config = config.changed("objective", turns=(1, 1))
    # Two steps are too few for the reviewer to earn trust, and the longest steps are those with every review.
    config = config.changed("selfplay", reviews="all")
    config = config.changed("eval", heldout_documents=min(HELD_OUT_DOCUMENTS, config.eval.heldout_documents))
    # Any other schedule would depend on the number of steps, which differs between the two.
    config = config.changed("optimizer", schedule="constant")
    return [config.changed("run", steps=steps, branch_from="") for steps in (1, 2)]


def conclude(config: Config) -> None:
    """Prints what the smoke test measured, and frees the disk of its weights."""
    folder = RunFolder(config.run.dir)
    metrics = folder.read_metrics()
    save_seconds = read_manifest(folder.newest_weights(prefer_export=False))["save_seconds"]
    models = [folder.of_model(model.name) for model in run_models(config)]
    for weights in (folder.checkpoints, folder.best, *(own.export for own in models), *(own.adapter for own in models)):
        shutil.rmtree(weights, ignore_errors=True)

    steps = config.run.steps
    step_seconds = _mean(metrics, "seconds/step")
    publish_seconds = _mean(metrics, "seconds/publish")
    hours = _projected_seconds(steps, step_seconds, save_seconds, config.checkpoint) / 3600
    measured = {
        "peak memory": f"{max(step['peak_gb'] for step in metrics):.1f} GB on the fullest rank",
        "usable tasks": _usable_tasks(metrics),
        "times": f"{step_seconds:.1f} s a step, of which {publish_seconds:.1f} to publish; {save_seconds:.1f} s a save",
        "projected hours": f"{hours:.1f} for {steps} steps, an estimate from these two, without queueing",
    }
    lines = [f"  {label:17}{text}" for label, text in measured.items()]
    say("\n".join(["The smoke test passed: it trained, saved and resumed.", *lines]))


def _projected_seconds(steps: int, step_seconds: float, save_seconds: float, checkpoint: CheckpointConfig) -> float:
    training_seconds = steps * step_seconds
    saves_by_steps = steps // checkpoint.every if checkpoint.every else 0
    saves_by_time = training_seconds // (60 * checkpoint.minutes) if checkpoint.minutes else 0
    return training_seconds + save_seconds * max(saves_by_steps, saves_by_time)


def _usable_tasks(metrics: list[dict[str, Any]]) -> str:
    if "rate/invalid" not in metrics[0]:
        return "none are made in a replay"
    return f"{1 - _mean(metrics, 'rate/invalid'):.0%} valid, {_mean(metrics, 'rate/usable'):.0%} solved only sometimes"


def _mean(metrics: list[dict[str, Any]], key: str) -> float:
    """Returns the mean over all steps. A step without the metric counts as 0."""
    return sum(step.get(key) or 0 for step in metrics) / len(metrics)
