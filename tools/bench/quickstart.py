"""The memory of `make quickstart`, summed over its processes."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from tools.bench.figures import Figure


def measure(scratch: Path) -> Iterator[Figure]:
    """Sums resident memory five times a second. A library that several processes share counts once for each."""
    command = [sys.executable, "-m", "megatron_alive.cli", "train", "equations", f"run.dir={scratch / 'run'}"]
    start, peak = time.monotonic(), 0
    with subprocess.Popen(command) as run:
        while run.poll() is None:
            with suppress(psutil.NoSuchProcess):
                driver = psutil.Process(run.pid)
                peak = max(peak, sum(p.memory_info().rss for p in [driver, *driver.children(recursive=True)]))
            time.sleep(0.2)
    if run.returncode:
        raise SystemExit("The quickstart failed.")
    details = f"it took {(time.monotonic() - start) / 60:.1f} minutes"
    yield Figure("The quickstart's peak memory", [peak / 1e9], "{:.1f} GB", at_most=10, details=details)
