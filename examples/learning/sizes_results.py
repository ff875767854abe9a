"""The table and the plot of sizes_run.py."""

import json
import math
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure
from sizes import review
from sizes_probe import PRAISE, accuracy_after

STUDENT_T = {5: 2.776}  # for a 95% interval of the mean, by the number of seeds
EDGE_STEPS = 5  # A run's start and end are means over so many.
COLOURS = "black", *TABLEAU_COLORS


def read(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, path.read_text().splitlines()))


def final_accuracy(run: Path) -> float:
    return float(read(run / "evaluations.jsonl")[-1]["accuracy"])


def mean_and_margin(values: list[float]) -> tuple[float, float]:
    return fmean(values), STUDENT_T[len(values)] * stdev(values) / math.sqrt(len(values))


def right_scores(episode_files: list[Path]) -> str:
    """Returns how many of the scores are those that the program would give."""
    tasks = [task for path in episode_files for episode in read(path) for task in episode["tasks"]]
    verdicts = [
        solution["score"] == float(review(solution["answer"] or "", task["target"]).split()[-1])
        for task in tasks
        for solution in task["solutions"]
        if solution["reviewer"]
    ]
    return f"{fmean(verdicts):.0%}" if verdicts else "-"


def table(runs: dict[str, list[Path]]) -> str:
    columns = "Method", "Rate", "Steps", "Held-out accuracy", "By seed", "After praise", "Right scores, first and last"
    lines = [f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
    for name, folders in runs.items():
        finals = list(map(final_accuracy, folders))
        mean, margin = mean_and_margin(finals)
        praised = fmean(accuracy_after(PRAISE, folder) for folder in folders)
        metrics = [read(folder / "metrics.jsonl") for folder in folders]
        episodes = [sorted(folder.glob("episodes/*")) for folder in folders]
        first = right_scores([path for own in episodes for path in own[:EDGE_STEPS]])
        last = right_scores([path for own in episodes for path in own[-EDGE_STEPS:]])
        lines.append(
            f"| {name} | {metrics[0][0]['lr']:g} | {fmean(map(len, metrics)):.0f} | {mean:.0%} ± {100 * margin:.0f} | "
            f"{', '.join(f'{100 * final:.0f}' for final in finals)} | {praised:.0%} | {first}, {last} |"
        )
    return "\n".join(lines)


def plot(runs: dict[str, list[Path]], path: Path) -> None:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    held_out, training = figure.subplots(1, 2)
    for place, folders in enumerate(runs.values()):
        finals = [100 * final_accuracy(folder) for folder in folders]
        colour = COLOURS[place % len(COLOURS)]
        mean, margin = mean_and_margin(finals)
        held_out.errorbar(mean, place, xerr=margin, fmt="D", color=colour, capsize=3)
        held_out.plot(finals, [place] * len(finals), ".", color=colour, alpha=0.5)
        training.plot(*_mean_curve(folders), color=colour)
    held_out.set_yticks(range(len(runs)), runs)
    held_out.invert_yaxis()
    held_out.set(xlabel="Held-out accuracy (%): seeds, mean and 95% interval", xlim=(-3, 103))
    training.set(xlabel="Generated tokens (thousands)", ylabel="Sampled accuracy on the run's own tasks (%)")
    figure.savefig(path, dpi=100)


def _mean_curve(folders: list[Path]) -> tuple[np.ndarray, np.ndarray]:
    metrics = [read(folder / "metrics.jsonl") for folder in folders]
    tokens = [np.cumsum([step["tokens/generated"] for step in own]) / 1000 for own in metrics]
    accuracies = [[100 * (step["accuracy"] or 0) for step in own] for own in metrics]
    grid = np.linspace(0, min(own[-1] for own in tokens), 30)
    return grid, np.mean([np.interp(grid, *pair) for pair in zip(tokens, accuracies, strict=True)], axis=0)
