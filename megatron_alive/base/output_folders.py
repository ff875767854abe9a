"""The names by which the folders that our own commands write are known. They are stored formats."""

import os
from contextlib import suppress
from pathlib import Path

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
EPISODES = "episodes"
LOGS = "logs"
WARMUP = "warmup"
CHECKPOINTS = "checkpoints"
EXPORT = "hf"
_RUN_PARTS = {METRICS, EPISODES, LOGS, WARMUP, CHECKPOINTS, EXPORT}
_ANSWER_KEYS = ("model/*.key.json", "base/*.key.json")
_SWEEP_PARTS = {"recipes", "sweep.csv", "sweep.html"}
_INDEX_PARTS = {"pieces", "offsets", "starts", "summary.json"}


def kind_of_output(folder: Path) -> str | None:
    """Returns what the folder is, as in "a run's folder", if one of our commands wrote it."""
    with suppress(OSError):
        names = set(os.listdir(folder))  # noqa: PTH208
        # A copy of a run's config is a recipe, and may lie anywhere.
        if CONFIG in names and names & _RUN_PARTS and _is_a_runs(folder / CONFIG):
            return "a run's folder"
        if any(any(folder.glob(pattern)) for pattern in _ANSWER_KEYS):
            return "an evaluation's folder"
        if len(names & _SWEEP_PARTS) > 1 and any(map(_is_a_runs, folder.glob(f"*/{CONFIG}"))):
            return "a sweep's folder"
        if names >= _INDEX_PARTS:
            return "the copy of a corpus"
    return None


def _is_a_runs(config: Path) -> bool:
    if not config.is_file():
        return False
    with config.open("rb") as file:
        start = file.read(256)
    return b"format_version:" in start and b"\nwritten_by:" in start
