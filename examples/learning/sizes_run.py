"""Do a reviewer's scores and critiques help? Compares ALIVE with its parts, on the world of sizes.py.

    .venv/bin/python examples/learning/sizes_run.py [FOLDER]

All methods start from one warm-up, and generate equally many tokens. Each tries the same rates on the tuning seeds,
and is then reported at its best rate on other seeds. Run again, it goes on where it stopped.
"""

import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean

from sizes import all_documents
from sizes_results import final_accuracy, plot, table
from sizes_teacher import teacher
from training import TrainAll, servers

HERE = Path(__file__).resolve().parent
WITHOUT_FCP, WITHOUT_SCORES = "objective.terms=[constructor, solver]", "selfplay.score_weight_short=0"
METHODS = {
    "alive": [],
    "no-reviewer": ["no-reviewer"],
    "soft-only": [WITHOUT_FCP],
    "fcp-only": [WITHOUT_SCORES],
    "shuffled-reviews": ["shuffled-reviews"],
    "random-masking": ["random-masking"],
    "guarded": ["guarded"],
}
# To find causes, these run again with the program as the reviewer. It is always right, and its tokens are free.
WITH_THE_PROGRAM = "alive", "soft-only", "fcp-only"
STEPS_WITH_REVIEWS = 24  # About so many fit the budget of tokens when the policy writes the reviews.
RATES = 2.5e-4, 5e-4, 1e-3
TUNING_SEEDS, REPORTED_SEEDS = (1, 2), (21, 22, 23, 24, 25)
WARM_UP = ["teacher.warmup_steps=30", "run.steps=30", "run.tokens=0", "optimizer.lr=3e-4"]


def prepare(folder: Path) -> list[str]:
    """Returns the settings that all runs share."""
    corpus, model = folder / "corpus.jsonl", folder / "model"
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in all_documents()))
    if not (model / "model.safetensors").exists():
        print("Pre-training the model", flush=True)
        subprocess.run([sys.executable, HERE / "sizes_model.py", model], check=True)
    masks = f"eval.masks_by={HERE / 'sizes.py'}:whole_list"
    return [str(HERE / "sizes.yaml"), f"model.path={model}", f"data.path={corpus}", masks]


def controls(program: list[str]) -> dict[str, list[str]]:
    """These tell apart what reviews cost, what the policy's mistakes in them do, and what right ones do."""
    reviewed = {f"{name}-program": [*METHODS[name], "external", *program] for name in WITH_THE_PROGRAM}
    return {"no-reviewer-short": ["no-reviewer", f"run.steps={STEPS_WITH_REVIEWS}"], **reviewed}


def train_seeds(
    train_all: TrainAll, folder: Path, methods: dict[str, list[str]], seeds: tuple[int, ...]
) -> dict[str, list[Path]]:
    """Returns the folders of each method's runs."""
    start = f"model.path={folder / 'warm-up' / 'hf'}"
    train_all({f"{name}-{seed}": [*own, start, f"run.seed={seed}"] for name, own in methods.items() for seed in seeds})
    return {name: [folder / f"{name}-{seed}" for seed in seeds] for name in methods}


def tune(train_all: TrainAll, folder: Path, methods: dict[str, list[str]]) -> dict[str, list[str]]:
    """Returns each method's best trial, whose name and settings hold the rate."""
    tuned = {}
    for name, own in methods.items():
        trials = {f"{name}-at-{rate:g}": [*own, f"optimizer.lr={rate}"] for rate in RATES}
        runs = train_seeds(train_all, folder, trials, TUNING_SEEDS)
        scores = {trial: fmean(map(final_accuracy, runs[trial])) for trial in trials}
        best = max(scores, key=scores.__getitem__)
        tuned[best] = trials[best]
        print(f"Tuning: {', '.join(f'{trial} {score:.1%}' for trial, score in scores.items())}", flush=True)
    return tuned


def main(place: str = "runs/sizes") -> None:
    (folder := Path(place).resolve()).mkdir(parents=True, exist_ok=True)
    with servers(folder, prepare(folder)) as train_all, teacher() as program:
        train_all({"warm-up": [*program, *WARM_UP]})
        methods = METHODS | controls([*program, "teacher.warmup_steps=0"])
        reported = train_seeds(train_all, folder, tune(train_all, folder, methods), REPORTED_SEEDS)
    runs = dict(zip(methods, reported.values(), strict=True))
    print(table(runs))
    plot(runs, folder / "sizes.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
