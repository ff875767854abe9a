"""The modelled GPU-hours of the 30B's on-policy steps on H100s, by this plan and by that of an earlier commit.

The earlier plan has the constants and lengths in which the targets were set. Nothing here is timed.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from megatron_alive import load_config
from megatron_alive.plan.estimate import Plan, make_plan
from megatron_alive.plan.search import LAYOUT_KEYS, as_settings, held_values
from tools.bench.figures import Figure
from tools.bench.startup import EARLIER, export

STEPS = 2048
# Each recipe, with its target.
RECIPES = {"on 32 GPUs": ("qwen3-30b-a3b-base", 1000), "at the cheapest": ("qwen3-30b-a3b-base-1node", 480)}
# Every output takes half of its limit, and every solution is reviewed.
ASSUMED = "plan.gpu=h100", "plan.response_share=0.5"


def measure(scratch: Path) -> Iterator[Figure]:
    earlier = export(EARLIER, scratch / EARLIER)
    for name, (recipe, target) in RECIPES.items():
        plain, fp8 = (_plan(recipe, f"rollout.quantization={kind}") for kind in ("none", "fp8"))
        per_second = plain.price.gpus * STEPS / 3600
        layout = as_settings(held_values(load_config(recipe), LAYOUT_KEYS))
        before, now = _earlier_step(earlier, recipe), _earlier_step(earlier, recipe, *layout)
        # The earlier plan knows no FP8, so its generation shrinks by the same share as in this one.
        saved = now["generation"] * (1 - fp8.step_seconds.generation / plain.step_seconds.generation)
        for label, seconds, own in (("", now["total"], plain), (", with FP8", now["total"] - saved, fp8)):
            details = (
                f"{per_second * before['total']:,.0f} for the recipe of {EARLIER}; "
                f"{per_second * own.step_seconds.total:,.0f} by today's model"
            )
            title = f"Modelled GPU-hours {name}{label}"
            yield Figure(title, [per_second * seconds], "{:,.0f}", at_most=target, details=details)


def _plan(recipe: str, *settings: str) -> Plan:
    return make_plan(load_config(recipe, "paper", *ASSUMED, *settings))


def _earlier_step(tree: Path, recipe: str, *layout: str) -> dict[str, float]:
    command = [sys.executable, "-m", "megatron_alive.cli", "plan", recipe, *ASSUMED, *layout, "--json"]
    environment = os.environ | {"PYTHONPATH": str(tree)}
    plan = json.loads(subprocess.run(command, cwd=tree, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    if not plan["fits"]:
        raise SystemExit(f"By the plan of {EARLIER}, {recipe} does not fit: {' '.join(plan['shortfalls'])}")
    return dict(plan["step_seconds"])
