"""CPU time and peak memory on worst-case inputs, at a usual size and at ten times it.

`python -m tools.bench.growth [WORD]` prints the figures as JSON, for the inputs whose names hold WORD.
"""

import contextlib
import json
import multiprocessing
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from megatron_alive.base.errors import UserError
from tools.bench import growth_files, growth_scoring
from tools.bench.figures import Figure

CAP_SECONDS = 60
CAP_BYTES = 3 * 10**9  # of address space
# Linear work grows tenfold, and quadratic work a hundredfold.
MOST_GROWTH = 20
# A shorter time is mostly noise, so it counts as this long in a ratio.
SHORTEST_SECONDS = 0.02
INPUTS = growth_files.INPUTS | {name: (case, 20_000, "characters") for name, case in growth_scoring.INPUTS.items()}


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float
    outcome: str

    def __str__(self) -> str:
        return ", ".join(filter(None, [f"{self.seconds:.2f} s", f"{self.megabytes:.0f} MB", self.outcome]))


def used() -> tuple[float, int]:
    """Returns the CPU seconds of this process and its workers, and the peak of the largest in bytes."""
    for worker in psutil.Process().children():  # Only one that has ended is counted.
        worker.kill()
        worker.wait()
    usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return sum(usage.ru_utime + usage.ru_stime for usage in usages), 1024 * max(usage.ru_maxrss for usage in usages)


def run_capped(name: str, size: int, folder: str, results: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (CAP_SECONDS, CAP_SECONDS))
    resource.setrlimit(resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES))
    case, _, _ = INPUTS[name]
    with contextlib.chdir(folder), contextlib.redirect_stdout(sys.stderr):
        work = case(size)
        start, _ = used()
        try:
            result = work()
            outcome = result if name.startswith("report") else ""
        except UserError:
            outcome = "refused"
        end, peak = used()
    results.send(Cost(end - start, peak / 1e6, str(outcome)))


def cost(name: str, size: int) -> Cost | None:
    """Runs one input in a process of its own. Returns None if it crashed or reached a cap."""
    received, results = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.get_context("fork").Process(target=run_capped, args=(name, size, folder, results))
        process.start()
        process.join()
    return received.recv() if process.exitcode == 0 else None


def figure(name: str) -> Figure:
    _, size, unit = INPUTS[name]
    usual, tenfold = cost(name, size), cost(name, 10 * size)
    growth = float("inf")
    if usual and tenfold:
        growth = max(tenfold.seconds, SHORTEST_SECONDS) / max(usual.seconds, SHORTEST_SECONDS)
    failed = "crashed, or reached a cap"
    details = f"{size:,} {unit}: {usual or failed}; ten times: {tenfold or failed}"
    return Figure(name, [growth], "{:.1f}×", at_most=MOST_GROWTH, details=details)


def measure(_scratch: Path) -> Iterator[Figure]:
    """Measures from a new process, since this one has imported torch, whose memory would count."""
    for line in subprocess.check_output([sys.executable, "-m", "tools.bench.growth"], text=True).splitlines():
        yield Figure(**json.loads(line))


if __name__ == "__main__":
    for chosen in INPUTS:
        if all(word in chosen for word in sys.argv[1:]):
            print(json.dumps(asdict(figure(chosen)), ensure_ascii=False), flush=True)
