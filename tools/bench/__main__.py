"""Runs the measures, each in a process of its own, and prints their table."""

import argparse
import os
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from tools.bench import machine, profile, updates

WORKS = updates.alive, updates.long, updates.moe, updates.hybrid, updates.lora, updates.widths, updates.portion
UPDATES = {work.__name__: work for work in WORKS}
# The module and function of each. They are imported on demand, since the updates need only the trainer's packages.
OTHERS = {
    "trace": ("trace", "measure"),
    "branches": ("branches", "measure"),
    "grpo": ("grpo", "measure"),
    "equations": ("steps", "equations"),
    "granite": ("steps", "granite"),
    "prompts": ("prompts", "measure"),
    "save": ("saving", "measure"),
    "startup": ("startup", "measure"),
    "hours": ("hours", "measure"),
    "selfplay": ("live", "selfplay"),
    "overhead": ("live", "overhead"),
    "publish": ("publish", "measure"),
    "quickstart": ("quickstart", "measure"),
    "driver": ("driver", "measure"),
    "eventloop": ("driver", "event_loop"),
    "lagging": ("lagging", "measure"),
    "schedules": ("schedules", "measure"),
    "saturation": ("schedules", "saturation"),
    "scaling": ("scaling", "measure"),
    "growth": ("growth", "measure"),
}


def run_here(name: str, profiled: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if profiled:
            lines = [profile.operators(UPDATES[name](scratch), scratch)]
        elif name in UPDATES:
            lines = [figure.row() for figure in updates.compare(UPDATES[name](scratch), scratch)]
        else:
            module, function = OTHERS[name]
            lines = [figure.row() for figure in getattr(import_module(f"tools.bench.{module}"), function)(scratch)]
    with Path(os.environ["BENCH_ROWS"]).open("a") as rows:
        rows.writelines(f"{line}\n" for line in lines)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=f"default: all of {', '.join(UPDATES | OTHERS)}")
    parser.add_argument("--profile", action="store_true", help="print the operators of our updates instead")
    arguments = parser.parse_args()
    known = list(UPDATES if arguments.profile else UPDATES | OTHERS)
    if unknown := set(arguments.measures) - set(known):
        parser.error(f"{', '.join(sorted(unknown))}: the measures are {', '.join(known)}")
    if "BENCH_ROWS" in os.environ:
        run_here(arguments.measures[0], arguments.profile)
        return 0

    heading, failed = f"{machine.describe()}; peak {machine.peak_flops() / 1e9:,.0f} GFLOP/s", []
    with tempfile.NamedTemporaryFile("r") as rows:
        environment = (
            os.environ | machine.ENVIRONMENT | {"BENCH_ROWS": rows.name, "BENCH_PEAK": str(machine.peak_flops())}
        )
        for name in arguments.measures or known:
            print(f"Measuring {name}", file=sys.stderr)
            command = [sys.executable, "-m", "tools.bench", name, *["--profile"] * arguments.profile]
            failed += [name] * bool(subprocess.run(command, env=environment, stdout=sys.stderr).returncode)
        header = "" if arguments.profile else "| measure | median (range) | target | detail |\n|---|---|---|---|\n"
        print(f"\n{heading}\n\n{header}{rows.read()}")
    if failed:
        print(f"These did not run to their end: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
