"""Trains many small runs on a few servers that stay up, since a server takes as long to start as such a run."""

import os
import queue
import secrets
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

ALIVE = str(Path(sys.executable).with_name("alive"))
WORKER_BYTES = 11 * 2**30  # for a server and a trainer of the largest model
TRIMMED = "weights-deleted"
# Takes each run's own settings, by its name. A run that has finished is left as it is.
TrainAll = Callable[[dict[str, list[str]]], None]


def _keep_only_the_adapter(run: Path) -> None:
    """A dozen LoRA runs would otherwise leave two dozen copies of the model."""
    (run / TRIMMED).touch()
    for weights in ("hf", "best", "checkpoints"):
        shutil.rmtree(run / weights, ignore_errors=True)


@contextmanager
def servers(folder: Path, settings: list[str]) -> Iterator[TrainAll]:
    """Each core has a server, as far as the memory allows, which its runs take in turn."""
    environment = os.environ | {"ALIVE_KEY": secrets.token_hex(24), "OMP_NUM_THREADS": "1"}
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    workers, free = max(1, min(4, len(os.sched_getaffinity(0)), memory // WORKER_BYTES)), queue.Queue[str]()

    def train(name: str, own_settings: list[str]) -> None:
        if (folder / name / "hf").exists() or (folder / name / TRIMMED).exists():
            return
        url = free.get()
        try:
            with (folder / f"{name}.log").open("w") as log:
                place = f"run.dir={folder / name}", f"rollout.urls=[{url}]"
                command = [ALIVE, "train", *settings, *own_settings, *place]
                if subprocess.run(command, env=environment, stdout=log, stderr=log).returncode:
                    sys.exit(f"{name} failed; see {log.name}")
        finally:
            free.put(url)
        if (folder / name / "adapter").exists():
            _keep_only_the_adapter(folder / name)
        print(f"Trained {name}", flush=True)

    def train_all(runs: dict[str, list[str]]) -> None:
        with ThreadPoolExecutor(workers) as threads:
            list(threads.map(train, runs, runs.values()))

    with ExitStack() as stack:
        for worker in range(workers):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            log = stack.enter_context((folder / f"server-{worker}.log").open("w"))
            command = [ALIVE, "serve", *settings, "--port", str(port)]
            server = stack.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
            stack.callback(server.terminate)
            free.put(f"http://127.0.0.1:{port}")
        yield train_all
