"""Does the default lose to its own ablations? Trains each method on several seeds, at equal generated tokens.

    .venv/bin/python examples/learning/compare.py brackets --gsm8k test.jsonl train.jsonl
    .venv/bin/python examples/learning/compare.py equations --gsm8k test.jsonl train.jsonl
    .venv/bin/python examples/learning/compare.py facts
    .venv/bin/python examples/learning/compare.py sorting

It prints a table of held-out accuracies, and plots them. Run again, it goes on where it stopped.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import equations
import sizes
import summary
from sizes_teacher import teacher
from training import TrainAll, servers

HERE = Path(__file__).resolve().parent
SEEDS = 101, 102, 103  # Nothing was tuned on these.
FORMAT_ALONE = [
    f"selfplay.solver_reward={HERE / 'equations.py'}:has_an_answer",
    f"selfplay.constructor_reward={HERE / 'equations.py'}:is_valid",
]
METHODS = {
    "brackets": {
        "no-reviewer": ["no-reviewer"],
        "default": [],
        "second-attempts": ["second-attempts"],
        "paper": ["paper"],
    },
    "equations": {
        "default": [],
        "no-reviewer": ["no-reviewer"],
        "second-attempts": ["second-attempts"],
        "shuffled": ["shuffled", "no-reviewer"],
        "format-alone": ["no-reviewer", *FORMAT_ALONE],
        "random-masking": ["random-masking"],
        "paper": ["paper"],
    },
    "facts": {
        "default": [],
        "no-reviewer": ["no-reviewer"],
        "second-attempts": ["second-attempts"],
        "paper": ["paper"],
    },
    "sorting": {
        "default": [],
        "no-reviewer": ["no-reviewer"],
        "second-attempts": ["second-attempts"],
        "paper": ["paper", "optimizer.lr=5e-4"],  # its best rate
    },
}
TITLES = {
    "brackets": "Granite 3.1 1B-A400M on GSM8K's chained calculations",
    "equations": "SmolLM2-135M on GSM8K's calculations",
    "facts": "A tiny Qwen3-MoE on facts",
    "sorting": "A tiny Qwen3 on sorting",
}
EQUATIONS_BUDGET = ["run.steps=100", "run.tokens=18000", "run.tensorboard=false"]
SORTING_WARM_UP = ["teacher.warmup_steps=30", "run.steps=30", "run.tokens=0", "optimizer.lr=3e-4"]


def prepare(world: str, folder: Path, gsm8k: Sequence[Path]) -> list[str]:
    """Writes the corpus and any model, and returns the settings that all of a world's runs share."""
    corpus, model = folder / "corpus.jsonl", folder / "model"
    if world == "brackets":
        _write_corpus(corpus, equations.chained_calculations(gsm8k))
        return [str(HERE / "brackets.yaml"), f"data.path={corpus}"]
    if world == "equations":
        _write_corpus(corpus, equations.calculations(gsm8k))
        return ["equations", f"data.path={corpus}", *EQUATIONS_BUDGET]
    if world == "facts":
        recipe, masks, pretraining = "recipe.yaml", "facts.py:fact", [HERE / "world.py", corpus, model]
    else:
        _write_corpus(corpus, sizes.all_documents())
        recipe, masks, pretraining = "sizes.yaml", "sizes.py:whole_list", [HERE / "sizes_model.py", model]
    if not (model / "model.safetensors").exists():
        print("Pre-training the model", flush=True)
        subprocess.run([sys.executable, *pretraining], check=True)
    return [str(HERE / recipe), f"model.path={model}", f"data.path={corpus}", f"eval.masks_by={HERE / masks}"]


def _write_corpus(path: Path, texts: Sequence[str]) -> None:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def warm_up(train_all: TrainAll, folder: Path) -> str:
    """Runs the real warm-up with a program as its teacher, and returns the setting that starts from its weights."""
    with teacher() as program:
        train_all({"warm-up": [*program, *SORTING_WARM_UP]})
    return f"model.path={folder / 'warm-up' / 'hf'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("world", choices=METHODS)
    parser.add_argument(
        "--gsm8k", type=Path, nargs="+", default=[], help="GSM8K's files, for `brackets` and `equations`"
    )
    parser.add_argument("--methods", nargs="+", help="only these")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    arguments = parser.parse_args()
    world, seeds = arguments.world, arguments.seeds
    names = arguments.methods or list(METHODS[world])
    if not set(names) <= set(METHODS[world]):
        parser.error(f"the methods of {world} are: {', '.join(METHODS[world])}")
    if world in ("brackets", "equations") and not arguments.gsm8k:
        parser.error(f"{world} needs --gsm8k")

    (folder := arguments.out.resolve() / world).mkdir(parents=True, exist_ok=True)
    with servers(folder, prepare(world, folder, arguments.gsm8k)) as train_all:
        start = [warm_up(train_all, folder)] if world == "sorting" else []
        train_all({f"{n}-{seed}": [*METHODS[world][n], *start, f"run.seed={seed}"] for seed in seeds for n in names})
    runs = {name: [folder / f"{name}-{seed}" for seed in seeds] for name in names}
    summary.plot(runs, TITLES[world], folder / "plot.png")
    print(f"{summary.table(runs)}\n\nThe plot is {folder / 'plot.png'}")


if __name__ == "__main__":
    main()
