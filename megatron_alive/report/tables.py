"""The text of a page's tables."""

import json
import os
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from megatron_alive.base.intervals import in_words
from megatron_alive.config.credentials import NOT_SHOWN, holds_secret
from megatron_alive.config.keys import DEFAULTS
from megatron_alive.config.recipes import PROVENANCE_KEYS
from megatron_alive.report.charts import eval_set_title
from megatron_alive.report.reading import Parent, Run

# Of one step's metrics, those whose names begin so describe its self-play.
RATES = ("accuracy", "reward/", "review_", "entropy", "length/", "rate/")
# Runs may differ in these although their settings are equal.
PROVENANCE = {
    "written_by.fingerprints.model": "the model's fingerprint",
    "written_by.fingerprints.corpus": "the corpus's fingerprint",
    "written_by.commit": "the commit",
}
LONGEST_SHARED_START = 80  # characters


def summary(run: Run, runs: Sequence[Run]) -> dict[str, str]:
    """Returns a run's row in the table of `runs`. A branch's tokens and time are those of its own steps."""
    steps = f"{len(run.metrics):,}"
    if not run.settings.get("run.tokens"):
        steps += f" of {run.settings.get('run.steps', '?')}"
    row = {"run": run.name}
    if any(other.parent for other in runs):
        row["branched from"] = _parent_in_words(run.parent, runs) if run.parent else ""
    own = run.without_parent()
    model = run.settings.get("model.path")
    row |= {
        "model": _setting_text("model.path", model) if model else "",
        "steps": steps,
        "generated tokens": f"{own.total('tokens/generated'):,.0f}",
        "time in steps": tqdm.format_interval(own.total("seconds/step")),
    }
    for name, scores in run.scores().items():
        cell = in_words(scores[0])
        if len(scores) > 1:
            cell += f" → {in_words(scores[-1])}"
        row[eval_set_title(name)] = cell
    return row


def _parent_in_words(parent: Parent, runs: Sequence[Run]) -> str:
    """Names the parent as the page does if it is one of the runs, and otherwise by its folder."""
    names = {run.folder.path: run.name for run in runs}
    return f"{names.get(parent.path, parent.path)} at step {parent.step:,}"


def differing_settings(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Returns each setting in which the runs differ, with its value in each run as text."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    compared = [key for key in keys if key != "run.dir" and not key.startswith(PROVENANCE_KEYS)]
    table = {}
    for key in [*compared, *PROVENANCE]:
        # The default stands for a setting that is newer than a run.
        values = [run.settings.get(key, DEFAULTS.get(key)) for run in runs if run.settings]
        if any(value != values[0] for value in values):
            texts = iter(_without_shared_start([_setting_text(key, value) for value in values]))
            table[PROVENANCE.get(key, key)] = [next(texts) if run.settings else "unknown" for run in runs]
    return table


def _setting_text(key: str, value: Any) -> str:
    if holds_secret(key, value):
        return NOT_SHOWN
    if isinstance(value, str) and value.strip():
        return value
    return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)


def _without_shared_start(texts: list[str]) -> list[str]:
    """Cuts long texts, such as prompts, so that the place where they begin to differ is in view."""
    shared = os.path.commonprefix(texts)  # noqa: RUF071 (these are texts, not paths)
    cut = shared[:-LONGEST_SHARED_START].rfind(" ")
    if cut < 0:
        return texts
    return [f"…{text[cut:]}" for text in texts]


def rates(metrics: dict[str, Any]) -> dict[str, str]:
    """Returns one step's self-play metrics as text, without those that had nothing to average."""
    shown = {}
    for prefix in RATES:
        for key, value in metrics.items():
            if not key.startswith(prefix) or value is None:
                continue
            if prefix in ("accuracy", "rate/"):
                shown[key] = f"{value:.1%}"
            elif prefix == "length/":
                shown[key] = f"{value:,.0f} tokens"
            else:
                shown[key] = f"{value:.3g}"
    return shown
