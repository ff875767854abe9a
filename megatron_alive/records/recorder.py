"""Writes a run's metrics, episodes, samples and scores, and shows its progress in the terminal."""

import json
import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import asdict, is_dataclass
from itertools import count
from pathlib import Path
from typing import Any

from tqdm import tqdm

from megatron_alive.base.atomic import write_atomically
from megatron_alive.base.disk import explaining_a_full_disk
from megatron_alive.base.json_files import encode_lines
from megatron_alive.base.terminal import say, warn
from megatron_alive.config.schema import Config
from megatron_alive.objective.samples import Metrics
from megatron_alive.objective.terms import KINDS, Kind
from megatron_alive.records.batch import Batch
from megatron_alive.records.dashboards import Dashboards
from megatron_alive.records.failures import Sizes, failures, steps_without_usable_task
from megatron_alive.records.folder import RECORDS, RunFolder, by_step
from megatron_alive.records.samples import encode_samples

# A warning that still holds is repeated after so many steps.
REPEAT_WARNING_STEPS = 20
# The metrics in the line that is printed after each step.
COLUMNS = {
    "accuracy": "accuracy {:.0%}",
    "reward/constructor": "constructor reward {:.2f}",
    "review_score": "review {:.2f}",
    "reviewer/trust": "trust {:.2f}",
    "rate/invalid": "invalid {:.0%}",
    **{f"loss/{term}": term + " loss {:.2f}" for term, kind in KINDS.items() if kind is Kind.LIKELIHOOD},
    **{f"kl/{term}": term + " KL {:.3f}" for term, kind in KINDS.items() if kind is Kind.HINTED},
    "teacher/tokens": "teacher {:,} tokens",
    "grad_norm": "grad {:.3g}",
    "clipped": "clipped {:.0%}",
    "logprob_gap": "gap {:.0e}",
    "seconds/step": "{:.0f} s",
}


def rewind(folder: RunFolder, step: int) -> None:
    """Takes back the records of later steps, which will be run again."""
    metrics = folder.read_metrics()
    write_atomically(folder.metrics, encode_lines(line for line in metrics if line["step"] <= step))
    if folder.evaluations.exists():
        # A run that starts again may have another model, so it keeps no score of step 0 either.
        kept = [line for line in folder.read_evaluations() if step > 0 and line["step"] <= step]
        write_atomically(folder.evaluations, encode_lines(kept))
    for parent in (folder.episodes, folder.samples, folder.answers, folder.snapshots):
        for number, path in by_step(parent).items():
            if number > step and path.is_dir():
                shutil.rmtree(path)
            elif number > step:
                path.unlink()


def archive_attempt(folder: RunFolder) -> None:
    """Moves the records of an attempt that saved no checkpoint to logs/, if it finished any step."""
    if not folder.read_metrics():
        return
    archives = (folder.logs / f"attempt-{number}" for number in count(1))
    archive = next(path for path in archives if not path.exists())
    archive.mkdir()
    shutil.copyfile(folder.config, archive / folder.config.name)
    for name in RECORDS:
        if (folder.path / name).exists():
            (folder.path / name).rename(archive / name)


def record_failed_input(folder: RunFolder, arguments: Sequence[object]) -> None:
    """Keeps the whole input on which a user's function failed. The error shows it shortened."""
    values = [asdict(value) if is_dataclass(value) and not isinstance(value, type) else value for value in arguments]
    write_atomically(folder.failed_input, json.dumps(values, indent=2, default=repr).encode())


class Recorder:
    """Adds to the records that are in the folder. Close it when the run ends."""

    def __init__(self, folder: RunFolder, config: Config) -> None:
        self._folder = folder
        self._settings = config.run
        self._sizes = Sizes.of(config.selfplay, config.prompts)
        self._history = folder.read_metrics()
        self._warned_at: dict[str, int] = {}  # by a failure's name, the step
        earlier = [*self._history, *map(_scores, folder.read_evaluations())]
        self._dashboards = Dashboards(config.run, config.model_dump(mode="json"), folder, earlier)
        self._bar = tqdm(initial=len(self._history), total=config.run.steps, unit="step", leave=False, disable=None)
        self.last_example: str | None = None

    def close(self) -> None:
        self._bar.close()
        self._dashboards.close()

    def record_step(self, step: int, metrics: Metrics, batch: Batch) -> None:
        if batch.episodes:
            _write(self._folder.episodes_file(step), encode_lines(batch.episodes))
        if self._settings.record_samples:
            _write(self._folder.samples_file(step), encode_samples(batch.samples))
        line = {"step": step, **metrics}
        _append(self._folder.metrics, line)
        self._history.append(line)
        self._dashboards.log(line)
        self.last_example = batch.example or self.last_example

        say(_step_line(step, self._settings.steps, metrics))
        self._bar.update()
        for name, warning in failures(self._history, self._sizes).items():
            if name not in self._warned_at or step >= self._warned_at[name] + REPEAT_WARNING_STEPS:
                self._warned_at[name] = step
                shown = batch.failing_outputs.get(name)
                warn(f"{warning} For example:\n{shown}" if shown else warning)

    def lost_patience(self) -> str | None:
        """Says why the run should stop, if `run.patience` steps in a row have had no usable task."""
        patience = self._settings.patience
        if not 0 < patience <= steps_without_usable_task(self._history):
            return None
        found = failures(self._history[-patience:], self._sizes)
        causes = [found[name] for name in found if name.startswith(("invalid", "unsolvable", "cut_off", "trivial"))]
        summary = f"No task was usable in {patience} step(s) in a row (run.patience), so it has nothing to learn from."
        return " ".join([summary, *causes, "`alive play` shows what the roles write."])

    def record_evaluation(self, line: dict[str, Any]) -> None:
        _append(self._folder.evaluations, line)
        self._dashboards.log(_scores(line))


def _step_line(step: int, steps: int, metrics: Metrics) -> str:
    shown = {key: value for key, value in metrics.items() if value is not None}
    if not metrics.get("trained/fcp"):
        shown.pop("loss/fcp", None)
    columns = [f"step {step}/{steps}"]
    columns += [form.format(shown[key]) for key, form in COLUMNS.items() if key in shown]
    if not sys.stderr.isatty():  # A batch job's log has no progress bar to show the time left.
        seconds_left = (steps - step) * (metrics.get("seconds/step") or 0)
        columns.append(f"{tqdm.format_interval(seconds_left)} left")
    return " | ".join(columns)


def _scores(evaluation: dict[str, Any]) -> dict[str, Any]:
    """Turns an evaluation's line into a line of metrics."""
    name = f"eval/{evaluation['name']}"
    scores = {"step": evaluation["step"], name: evaluation["accuracy"]}
    if rates := evaluation.get("self_correction"):
        scores |= {f"{name}/fixed": rates["fixed"], f"{name}/broken": rates["broken"]}
    return scores


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, content)


def _append(path: Path, line: dict[str, Any]) -> None:
    with explaining_a_full_disk(f"{path.name} was not written", path.parent), path.open("ab") as file:
        file.write(encode_lines([line]))
        file.flush()
        os.fsync(file.fileno())
