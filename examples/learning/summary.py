"""The table and the plot of a comparison, from the folders of each method's runs."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from megatron_alive.base.intervals import Interval, paired_difference, student

BASELINE = "no-reviewer"
Runs = dict[str, list[Path]]  # for each method, one folder a seed


def table(runs: Runs) -> str:
    rows = [_row(name, folders, runs.get(BASELINE, folders)) for name, folders in runs.items()]
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _row(name: str, folders: list[Path], baseline: list[Path]) -> dict[str, str]:
    metrics = [_read(folder / "metrics.jsonl") for folder in folders]
    ends = _ends(folders)
    lead_over_masks = lead_over_seeds = ""
    if folders != baseline:
        lead_over_masks = _in_points(paired_difference(_by_mask(baseline, -1), _by_mask(folders, -1)))
        if len(folders) > 1:
            lead_over_seeds = _in_points(
                student([own - other for own, other in zip(ends, _ends(baseline), strict=True)])
            )
    return {
        "Method": name,
        "Steps": f"{fmean(map(len, metrics)):.0f}",
        "Tokens": f"{fmean(sum(step['tokens/generated'] for step in own) for own in metrics):,.0f}",
        "Start": f"{fmean(_by_mask(folders, 0)):.1%}",
        "End": f"{fmean(ends):.1%}",
        "By seed": ", ".join(f"{100 * end:.1f}" for end in ends),
        "Lead, over masks": lead_over_masks,
        "Lead, over seeds": lead_over_seeds,
        "Trust at the end": _at_the_end(metrics, "reviewer/trust", "{:.2f}"),
        "Repeats at the end": _at_the_end(metrics, "rate/duplicate", "{:.0%}"),
    }


def plot(runs: Runs, title: str, file: Path) -> None:
    """Draws an arrow from each method's mean score before training to that after it, and a dot for each seed."""
    figure = Figure(figsize=(7, 1.1 + 0.45 * len(runs)), layout="constrained")
    axes = figure.subplots()
    for row, folders in enumerate(runs.values()):
        start, ends = fmean(_by_mask(folders, 0)), _ends(folders)
        arrow = {"arrowstyle": "-|>", "color": "#0072b2", "linewidth": 2, "shrinkA": 0, "shrinkB": 0}
        axes.annotate("", (fmean(ends), row), (start, row), arrowprops=arrow)
        axes.annotate(f"{fmean(ends):.1%}", (fmean(ends), row), (0, 6), textcoords="offset points", ha="center")
        (before,) = axes.plot(start, row, "|", color="black", markersize=12)
        (seeds,) = axes.plot(ends, [row + 0.22] * len(ends), "o", color="#d55e00", markersize=4)
    axes.set_yticks(range(len(runs)), list(runs))
    axes.set(title=title, xlabel="held-out accuracy", ylim=(len(runs) - 0.5, -0.6))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend([before, seeds], ["before training", "after it, by seed"], loc="outside lower right", ncols=2)
    figure.savefig(file, dpi=130)


def _by_mask(folders: list[Path], evaluation: int) -> list[float]:
    """Returns the share of the runs that got each mask right, in their first evaluation (0) or their last (-1)."""
    verdicts = []
    for folder in folders:
        answers = _read(sorted(folder.glob("evaluations/step_*/heldout.jsonl"))[evaluation])
        verdicts.append([answer["correct"] for answer in sorted(answers, key=lambda answer: answer["id"])])
    return [fmean(of_one_mask) for of_one_mask in zip(*verdicts, strict=True)]


def _ends(folders: list[Path]) -> list[float]:
    return [fmean(_by_mask([folder], -1)) for folder in folders]


def _in_points(interval: Interval) -> str:
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * value for value in interval))


def _at_the_end(metrics: list[list[dict[str, Any]]], key: str, form: str) -> str:
    """Formats a metric's mean over the last five steps of each run."""
    values = [step[key] for own in metrics for step in own[-5:] if step.get(key) is not None]
    return form.format(fmean(values)) if values else ""


def _read(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, path.read_text().splitlines()))
