"""A sweep's table and plots, from whatever its runs have recorded so far."""

import csv
import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_alive.base.atomic import write_atomically
from megatron_alive.base.errors import UserError
from megatron_alive.base.intervals import in_words
from megatron_alive.base.terminal import say, text_table
from megatron_alive.config.schema import RunConfig
from megatron_alive.models.architecture import read_architecture
from megatron_alive.models.locate import locate_model
from megatron_alive.models.table import count_parameters
from megatron_alive.records.folder import Budget, RunFolder
from megatron_alive.report import charts
from megatron_alive.report.page import warnings_of, write_page
from megatron_alive.report.reading import Run, read_runs
from megatron_alive.sweep.grid import Point

# The columns that scores are plotted against, with their labels.
AXES = {
    "parameters": "total parameters",
    "active_parameters": "active parameters",
    "tokens": "generated tokens",
    "seconds": "seconds in steps",
}
# The columns that are sums over a run's steps, with the metric that each adds up.
SPENT = {"tokens": "tokens/generated", "seconds": "seconds/step"}


@dataclass(frozen=True)
class _Result:
    run: Run
    variant: int  # its place among the sweep's variants, which gives it its colour
    row: dict[str, Any]  # of sweep.csv


def gather(grid: Sequence[Point], folder: Path) -> None:
    """Writes sweep.csv and sweep.html, and prints the table."""
    begun = {point.name: point for point in grid if RunFolder(folder / point.name).config.exists()}
    if not begun:
        say("No run has begun. With --gather, the same command makes the table later.")
        return
    runs = read_runs([folder / name for name in begun])
    variants = list(dict.fromkeys(point.variant for point in grid))
    results = [_Result(run, variants.index(begun[run.name].variant), _csv_row(run)) for run in runs]

    eval_sets = list(dict.fromkeys(name for run in runs for name in run.scores()))
    sections = {}
    for eval_set in eval_sets:
        title = f"{charts.eval_set_title(eval_set)}: the last score, with its 95% interval"
        sections[title] = [_plot(results, len(variants), eval_set, axis) for axis in AXES]

    _write_csv(folder / "sweep.csv", [result.row for result in results])
    table = [_table_row(result) for result in results]
    coloured = [(charts.colour(result.variant), row) for result, row in zip(results, table, strict=True)]
    write_page(folder / "sweep.html", f"the sweep {folder.name}", coloured, sections, warnings_of(runs))
    say(f"\n{text_table(table)}\n\nWrote sweep.csv and sweep.html in {folder}")
    if not eval_sets:
        say("It has no plots, since no run has been scored: see eval.heldout_documents and eval.benchmarks.")


def _plot(results: Sequence[_Result], variants: int, eval_set: str, axis: str) -> charts.Chart | None:
    """Plots each run's last score against one of the AXES. Returns None if no run has both."""
    groups: list[list[charts.ScatterPoint]] = [[] for _ in range(variants)]
    for result in results:
        row = result.row
        if row[axis] is None or eval_set not in row:
            continue
        x = row[axis]
        if axis in SPENT:  # A run in progress has spent more since it was scored.
            x = result.run.total(SPENT[axis], last_step=row[f"{eval_set}_step"])
        point = charts.ScatterPoint(x, row[eval_set], row[f"{eval_set}_low"], row[f"{eval_set}_high"])
        groups[result.variant].append(point)
    if not any(groups):
        return None
    return charts.scatter(f"Against {AXES[axis]}", AXES[axis], groups)


def _write_csv(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    content = io.StringIO()
    writer = csv.DictWriter(content, columns)
    writer.writeheader()
    writer.writerows(rows)
    write_atomically(path, content.getvalue().encode())


def _csv_row(run: Run) -> dict[str, Any]:
    budget = Budget(run.settings.get("run.steps", RunConfig().steps), run.settings.get("run.tokens", 0))
    is_finished = run.folder.is_finished(budget)
    row: dict[str, Any] = {
        "run": run.name,
        "finished": is_finished,
        "steps": len(run.metrics),
        "parameters": None,
        "active_parameters": None,
    }
    with suppress(UserError):  # The starting model may be gone.
        model = str(run.folder.export) if is_finished else run.settings["model.path"]
        architecture = read_architecture(locate_model(model, ["config.json"]))
        row["parameters"] = count_parameters(architecture)
        row["active_parameters"] = count_parameters(architecture, architecture.active_experts)
    for column, metric in SPENT.items():
        row[column] = round(run.total(metric), 1)
    for eval_set, scores in run.scores().items():
        first, last = scores[0], scores[-1]
        row |= {
            f"{eval_set}_before": first["accuracy"],
            f"{eval_set}_step": last["step"],
            eval_set: last["accuracy"],
            f"{eval_set}_low": last["low"],
            f"{eval_set}_high": last["high"],
        }
    return row


def _table_row(result: _Result) -> dict[str, str]:
    """Returns a run's row as the terminal and the page show it."""
    row = result.row
    steps = str(row["steps"]) if row["finished"] else f"{row['steps']}, unfinished"
    cells = {"run": result.run.name, "steps": steps}
    for axis, label in AXES.items():
        cells[label] = "" if row[axis] is None else f"{row[axis]:,.0f}"
    for eval_set, scores in result.run.scores().items():
        cells[eval_set] = f"{scores[0]['accuracy']:.1%} → {in_words(scores[-1])}"
    return cells
