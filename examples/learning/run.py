"""Does the loop teach a model anything? Trains a tiny Qwen3-MoE with ALIVE, also with a lag, and controls.

    .venv/bin/python examples/learning/run.py [FOLDER]

It exits with 1 unless held-out accuracy rises beyond its interval in every seed of ALIVE, with the lag and without,
and in no seed of the shuffled control. Run again, it goes on where it stopped.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from training import ALIVE, servers

HERE = Path(__file__).resolve().parent
# Two steps of training at this rate move the log-probabilities far more than rounding does.
LAGGING = ["rollout.max_staleness=2", "rollout.max_logprob_gap=1"]
ARMS = {
    "alive": [],
    "lagging": LAGGING,
    "shuffled": ["shuffled"],
    "no-reviewer": ["no-reviewer"],
    "soft-only": ["objective.terms=[constructor, solver]"],
    "fcp-only": ["selfplay.score_weight_short=0"],
    "random-masking": ["random-masking"],
}
SEEDS = (0, 1, 2)


def prepare(folder: Path) -> list[str]:
    """Returns the settings that all runs share."""
    corpus, model = folder / "corpus.jsonl", folder / "model"
    if not (model / "model.safetensors").exists():
        print("Making the corpus and the model", flush=True)
        subprocess.run([sys.executable, HERE / "world.py", corpus, model], check=True)
    masks = f"eval.masks_by={HERE / 'facts.py'}:fact"
    return [str(HERE / "recipe.yaml"), f"model.path={model}", f"data.path={corpus}", masks, "selfplay.random_words=1"]


def has_risen(run: Path) -> bool:
    """Prints its line of the table too."""
    lines: list[dict[str, Any]] = list(map(json.loads, (run / "evaluations.jsonl").read_text().splitlines()))
    before, after = ("{accuracy:.1%} ({low:.1%} to {high:.1%})".format(**line) for line in (lines[0], lines[-1]))
    risen = bool(lines[-1]["low"] > lines[0]["high"])
    print(f"| {run.name} | {before} | {after} | {'yes' if risen else 'no'} |")
    return risen


def main(place: str = "runs/learning") -> int:
    (folder := Path(place).resolve()).mkdir(parents=True, exist_ok=True)
    runs = {f"{arm}-{seed}": [*recipes, f"run.seed={seed}"] for arm, recipes in ARMS.items() for seed in SEEDS}
    with servers(folder, prepare(folder)) as train_all:
        train_all(runs)
    first_seed = [folder / f"{arm}-{SEEDS[0]}" for arm in ARMS]
    subprocess.run([ALIVE, "report", *first_seed, "--out", folder / "report.html"], check=True)
    print("\n| run | before | after | risen beyond the interval |\n|---|---|---|---|")
    risen = {arm: [has_risen(folder / f"{arm}-{seed}") for seed in SEEDS] for arm in ARMS}
    return 0 if all(risen["alive"] + risen["lagging"]) and not any(risen["shuffled"]) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
