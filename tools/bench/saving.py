"""What a save adds to its step, with the real server and the real trainer on a core each."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import batched
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from megatron_alive.cli import main
from megatron_alive.driver.checkpoints import Checkpoints
from megatron_alive.driver.loop import Loop
from megatron_alive.driver.policies import Policies
from megatron_alive.driver.rollouts import Rollouts
from tools.bench.figures import REPEATS, Figure, spread
from tools.bench.lagging import random_grpo_run, server_on_another_core

# What follows a step, in turn: no save, the run's own, or one that ends before the next step is played.
KINDS = "none", "hidden", "first"
# Few and long responses make generation longer than a save, and keep the updates short.
SIZES = "documents_per_step=1", "tasks_per_document=1", "solutions_per_task=4"
RESPONSE_TOKENS = 112
# Of each kind in a repeat, which takes their median. Generation alone varies by more than a tenth of a save.
ROUNDS = 3


def measure(scratch: Path) -> Iterator[Figure]:
    """Always on the CPU. It times the stretch from the end of a step to the start of the next one's update."""
    settings = random_grpo_run(scratch, width=512, layers=8)
    settings += [*(f"selfplay.{size}" for size in SIZES), f"prompts.solver.max_tokens={RESPONSE_TOKENS}"]
    # The first save is left out, since it has no earlier checkpoint to prune.
    kinds = ["first", *KINDS * ROUNDS * REPEATS]
    with server_on_another_core(settings, scratch) as url:
        own = f"rollout.urls=[{url}]", f"run.dir={scratch / 'run'}", f"run.steps={len(kinds) + 1}"
        seconds = _stretches([*settings, *own, "checkpoint.every=1", "checkpoint.keep=1"], [*kinds, "none"])[1:]
    by_kind = [seconds[start :: len(KINDS)] for start in range(len(KINDS))]
    none, hidden, first = ([median(rounds) for rounds in batched(own, ROUNDS)] for own in by_kind)
    saves = [after - plain for plain, after in zip(none, first, strict=True)]
    added = [(beside - plain) / save for plain, beside, save in zip(none, hidden, saves, strict=True)]
    size = sum(file.stat().st_size for file in scratch.glob("run/checkpoints/step_*/*"))
    details = (
        f"{size / 1e6:.0f} MB in {spread(saves, '{:.2f} s')}; generating {spread(none, '{:.2f} s')}, "
        f"and with the save {spread(hidden, '{:.2f} s')}"
    )
    yield Figure("The share of a save's time that it adds to its step", added, "{:.0%}", at_most=0.1, details=details)


def _stretches(settings: list[str], kinds: list[str]) -> list[float]:
    """Runs `alive train`, in which `kinds` says what follows each step."""
    ends: list[float] = []
    starts: list[float] = []
    save_and_measure, train = Loop.save_and_measure, Policies.train

    async def nothing(*_: object) -> None:
        pass

    changes: dict[str, Any] = {
        "none": patch.object(Checkpoints, "after_step", nothing),
        "hidden": nullcontext(),
        "first": patch.object(Rollouts, "play_ahead", lambda _: None),
    }

    async def noting_the_end(loop: Loop, step: int) -> None:
        ends.append(time.perf_counter())
        with changes[kinds[step - 1]]:
            await save_and_measure(loop, step)

    async def noting_the_start(*arguments: Any) -> Any:
        starts.append(time.perf_counter())
        return await train(*arguments)

    with patch.object(Loop, "save_and_measure", noting_the_end), patch.object(Policies, "train", noting_the_start):
        if status := main(["train", *settings]):
            raise SystemExit(status)
    return [start - end for end, start in zip(ends[:-1], starts[1:], strict=True)]
