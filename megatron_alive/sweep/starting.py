"""Starts a sweep's runs, no more than so many at once: on this machine, or on Slurm."""

import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from megatron_alive.base.errors import UserError
from megatron_alive.base.stop import Stop
from megatron_alive.base.terminal import say
from megatron_alive.launch.checks import checked_config
from megatron_alive.launch.cluster import Cluster
from megatron_alive.launch.jobs import find_job
from megatron_alive.launch.submission import Submission
from megatron_alive.launch.submit import submit
from megatron_alive.process.machine import process_environment, visible_gpus

POLL_SECONDS = 0.2


@dataclass(frozen=True)
class _Started:
    name: str
    log: Path
    process: subprocess.Popen[bytes]


def run_here(recipes: dict[str, Path], folder: Path, local_cluster: str | None, jobs: int) -> list[str]:
    """Runs the recipes, `jobs` at a time, each on an equal share of the GPUs or cores.

    Returns the names of those that failed. The others go on without them.
    """
    gpus = visible_gpus()
    jobs = min(jobs, len(recipes))
    if gpus and len(gpus) < jobs:
        raise UserError(f"{jobs} jobs at once need as many GPUs, but this machine has {len(gpus)}. Lower --jobs.")
    command = [sys.executable, "-P", "-m", "megatron_alive.cli"]
    command += ["launch", "--cluster", local_cluster] if local_cluster else ["train"]
    logs = folder / "logs"
    logs.mkdir(exist_ok=True)

    waiting = list(recipes)
    running: dict[int, _Started] = {}  # by slot
    failed = []
    with Stop() as stop:
        try:
            while waiting or running:
                for slot in range(jobs):
                    if waiting and slot not in running:
                        name = waiting.pop(0)
                        environment = _slot_environment(gpus, slot, jobs)
                        running[slot] = _start(name, [*command, str(recipes[name])], environment, logs)
                time.sleep(POLL_SECONDS)
                stop.check()
                for run in _take_ended(running):
                    if run.process.returncode:
                        failed.append(run.name)
                        say(f"{run.name} failed. {_last_error(run.log)}")
                    else:
                        say(f"{run.name} is finished.")
        finally:
            for run in running.values():
                run.process.terminate()  # On this signal a run saves, and stops.
            for run in running.values():
                run.process.wait()
    return failed


def _slot_environment(gpus: list[str], slot: int, slots: int) -> dict[str, str]:
    per_slot = len(gpus) // slots
    return os.environ | process_environment(gpus[slot * per_slot : (slot + 1) * per_slot], slots)


def _start(name: str, command: list[str], environment: dict[str, str], logs: Path) -> _Started:
    log = logs / f"{name}.log"
    say(f"Starting {name}; see {log}")
    with log.open("ab") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    return _Started(name, log, process)


def _take_ended(running: dict[int, _Started]) -> list[_Started]:
    """Frees the slots of the runs that have ended, and returns those runs."""
    slots = [slot for slot, run in running.items() if run.process.poll() is not None]
    return [running.pop(slot) for slot in slots]


def _last_error(log: Path) -> str:
    for line in reversed(log.read_text(errors="replace").splitlines()):
        if line.startswith("error: "):
            return line
    return ""


def submit_in_lanes(recipes: dict[str, Path], folder: Path, cluster: Cluster, jobs: int) -> None:
    """Submits all the runs now, in `jobs` lanes, so that nothing has to stay on the login node.

    Each job waits for those before it in its lane. Jobs of an earlier submission are left as they are, and the new
    ones come after them all.
    """
    earlier = _live_jobs(recipes, folder)
    paths = [path for name, path in recipes.items() if name not in earlier]
    configs = [checked_config([str(path)], cluster, dry_run=False) for path in paths]
    lanes: dict[int, list[str]] = defaultdict(list)  # the ids of each lane's jobs
    for number, config in enumerate(configs):
        lane = lanes[number % jobs]
        # It waits for the whole lane, or else cancelling one job would set the next free too early.
        submit(Submission(config, _waiting_for([*earlier.values(), *lane], cluster), smoke=False))
        lane.append(find_job(config.run.dir).id)


def _live_jobs(names: Iterable[str], folder: Path) -> dict[str, str]:
    """Returns the Slurm job id of each run that is still queued or running."""
    live = {}
    for name in names:
        with suppress(UserError):  # The run was never submitted.
            job = find_job(str(folder / name))
            if job.executor == "slurm" and job.state():
                live[name] = job.id
                say(f"{name} is still job {job.id}.")
    return live


def _waiting_for(job_ids: list[str], cluster: Cluster) -> Cluster:
    """Adds a dependency on these jobs to the cluster's sbatch options, beside any that it has."""
    if not job_ids:
        return cluster
    dependency = ":".join(["afterany", *job_ids])
    if "dependency" in cluster.sbatch:
        dependency = f"{cluster.sbatch['dependency']},{dependency}"
    return cluster.model_copy(update={"sbatch": cluster.sbatch | {"dependency": dependency}})
