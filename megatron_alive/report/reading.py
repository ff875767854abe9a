"""Reads a run's folder for a report, whether the run is over or not."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jinja2.utils import htmlsafe_json_dumps

from megatron_alive.base.errors import UserError
from megatron_alive.base.json_files import read_lines
from megatron_alive.records.failures import is_in_range, is_out_of_range
from megatron_alive.records.folder import RunFolder, by_step
from megatron_alive.records.saved_config import read_saved_settings

# An episode at the paper's size takes over 1 MB, so a page shows a selection.
SHOWN_STEPS = 24
EPISODE_BYTES = 12 * 10**6  # for all the runs of a page together

Episode = dict[str, Any]


@dataclass(frozen=True)
class Parent:
    """The run that another branched from. The branch's records begin with copies of its lines up to `step`."""

    path: Path
    step: int


@dataclass(frozen=True)
class Run:
    name: str
    folder: RunFolder
    settings: dict[str, Any]  # by dotted key
    metrics: list[dict[str, Any]]
    evaluations: list[dict[str, Any]]
    parent: Parent | None = None

    def without_parent(self) -> "Run":
        """Returns the run with only the records of the steps that it took itself."""
        if self.parent is None:
            return self
        metrics = [line for line in self.metrics if line["step"] > self.parent.step]
        evaluations = [line for line in self.evaluations if line["step"] > self.parent.step]
        return replace(self, metrics=metrics, evaluations=evaluations, parent=None)

    def series(self, key: str) -> tuple[list[int], list[float]]:
        """Returns the steps that have a number for this metric, and those numbers. One out of range is left out."""
        lines = [line for line in self.metrics if is_in_range(line.get(key))]
        if key.startswith("loss/"):  # A term that had nothing to train on is recorded with a loss of 0.
            lines = [line for line in lines if line.get(key.replace("loss/", "trained/")) != 0]
        return [line["step"] for line in lines], [line[key] for line in lines]

    def steps_out_of_range(self, key: str) -> list[int]:
        return [line["step"] for line in self.metrics if is_out_of_range(line.get(key))]

    def has(self, key: str) -> bool:
        """Tells whether any step has a number for this metric."""
        steps, _ = self.series(key)
        return bool(steps)

    def total(self, key: str, last_step: float = math.inf) -> float:
        """Returns the sum of a metric over the steps up to `last_step`."""
        return sum(value for step, value in zip(*self.series(key), strict=True) if step <= last_step)

    def scores(self) -> dict[str, list[dict[str, Any]]]:
        """Returns each evaluation set's scores, in the order of their steps."""
        names = dict.fromkeys(line["name"] for line in self.evaluations)
        return {name: [line for line in self.evaluations if line["name"] == name] for name in names}

    def episodes(self, max_bytes: int) -> dict[int, list[Episode]]:
        """Returns the first episodes of steps spread evenly over the run, which take at most `max_bytes` in a page."""
        files = _spread(list(by_step(self.folder.episodes).items()), SHOWN_STEPS)
        candidates = []
        for step, file in files:
            if lines := read_lines(file):
                candidates.append((step, _first_that_fit(lines, max_bytes // len(files)) or lines[:1]))
        if not candidates:
            return {}

        # A step's first episode may be larger than its share, and then fewer steps are shown.
        sizes = {step: _page_bytes(episodes) for step, episodes in candidates}
        for count in range(len(candidates), 0, -1):
            shown = dict(_spread(candidates, count))
            if sum(sizes[step] for step in shown) <= max_bytes:
                return shown

        # Not even one episode fits, so some of its tasks stand for it.
        step, episodes = candidates[-1]
        shortened = first_episodes(episodes[:1], max_bytes)
        return {step: shortened} if shortened else {}


def first_episodes(episodes: list[Episode], max_bytes: int) -> list[Episode]:
    """Returns the first episodes that fit in `max_bytes` of a page, or else the first one with only some tasks."""
    whole = _first_that_fit(episodes, max_bytes)
    if whole or not episodes:
        return whole
    episode = episodes[0]
    tasks = _first_that_fit(episode.get("tasks", []), max_bytes - _page_bytes(episode | {"tasks": []}))
    return [episode | {"tasks": tasks}] if tasks else []


def _spread[T](items: list[T], most: int) -> list[T]:
    """Returns up to `most` items at even distances, from the first to the last. A single one is the last."""
    count = min(most, len(items))
    if count == 1:
        return items[-1:]
    return [items[number * (len(items) - 1) // (count - 1)] for number in range(count)]


def _first_that_fit[T](items: list[T], max_bytes: int) -> list[T]:
    """Returns as many of the first items as take at most `max_bytes` in a page."""
    total = 0
    for number, item in enumerate(items):
        total += _page_bytes([item])
        if total > max_bytes:
            return items[:number]
    return items


def _page_bytes(value: object) -> int:
    """Returns a value's size in the page, where `<` and every character outside ASCII are escaped."""
    return len(htmlsafe_json_dumps(value))


def read_runs(folders: list[Path]) -> list[Run]:
    """Reads the runs, and names each by as much of the end of its path as tells it from the others."""
    paths = list(dict.fromkeys(folder.expanduser().resolve() for folder in folders))
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [_read_run(RunFolder(path), str(Path(*path.parts[-depth:]))) for path in paths]


def _read_run(folder: RunFolder, name: str) -> Run:
    if not (folder.config.is_file() or folder.metrics.is_file()):
        raise UserError(
            f"{folder.path} is no run's folder: it has neither {folder.config.name} nor {folder.metrics.name}."
        )
    settings = read_saved_settings(folder)
    run = Run(name, folder, settings, folder.read_metrics(), folder.read_evaluations(), _parent(folder, settings))
    _require_keys(folder.metrics, run.metrics, {"step"})
    _require_keys(folder.evaluations, run.evaluations, {"step", "name", "accuracy", "low", "high", "questions"})
    return run


def _parent(folder: RunFolder, settings: dict[str, Any]) -> Parent | None:
    path = settings.get("written_by.parent.run")
    step = settings.get("written_by.parent.step")
    if path is None and step is None:
        return None
    if not isinstance(path, str) or not isinstance(step, int):
        raise UserError(
            f"{folder.config}: written_by.parent needs a folder as `run` and a whole number as `step`, "
            f"but has {path!r} and {step!r}."
        )
    return Parent(Path(path), step)


def _require_keys(file: Path, lines: list[dict[str, Any]], keys: set[str]) -> None:
    for number, line in enumerate(lines, start=1):
        if lacking := keys - line.keys():
            raise UserError(f"{file}: record {number} has no {min(lacking)!r}.")
