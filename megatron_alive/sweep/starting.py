"""Starts a sweep's runs, no more than so many at once: on this machine, or on Slurm."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from megatron_alive.base.errors import UserError
from megatron_alive.base.stop import Stop
from megatron_alive.base.tasks import POLL_SECONDS
from megatron_alive.base.terminal import say
from megatron_alive.launch.checks import checked_submission
from megatron_alive.launch.cluster import Cluster
from megatron_alive.launch.jobs import find_job
from megatron_alive.launch.submit import submit
from megatron_alive.process.machine import process_environment, visible_gpus

Running = subprocess.Popen[bytes]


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
    (folder / "logs").mkdir(exist_ok=True)
    logs = {name: folder / "logs" / f"{name}.log" for name in recipes}

    def start(name: str, slot: int) -> Running:
        say(f"Starting {name}; see {logs[name]}")
        share = len(gpus) // jobs
        environment = os.environ | process_environment(gpus[slot * share : (slot + 1) * share], jobs)
        with logs[name].open("ab") as log:
            words = [*command, str(recipes[name])]
            return subprocess.Popen(words, env=environment, stdout=log, stderr=log, start_new_session=True)

    waiting, failed = list(recipes), []
    running: dict[int, tuple[str, Running]] = {}  # by slot
    with Stop() as stop:
        try:
            while waiting or running:
                for slot in range(jobs):
                    if waiting and slot not in running:
                        name = waiting.pop(0)
                        running[slot] = name, start(name, slot)
                time.sleep(POLL_SECONDS)
                stop.check()
                for slot in [slot for slot, (_, process) in running.items() if process.poll() is not None]:
                    name, process = running.pop(slot)
                    if process.returncode:
                        failed.append(name)
                    say(f"{name} failed. {_last_error(logs[name])}" if process.returncode else f"{name} is finished.")
        finally:
            for _, process in running.values():
                process.terminate()  # On this signal a run saves, and stops.
            for _, process in running.values():
                process.wait()
    return failed


def _last_error(log: Path) -> str:
    lines = reversed(log.read_text(errors="replace").splitlines())
    return next((line for line in lines if line.startswith("error: ")), "")


def submit_in_lanes(recipes: dict[str, Path], folder: Path, cluster: Cluster, jobs: int) -> None:
    """Submits all the runs now, in `jobs` lanes, so that nothing has to stay on the login node.

    Each job waits for those before it in its lane. Jobs of an earlier submission are left as they are, and the new
    ones come after them all.
    """
    earlier = {}  # the id of each run's job that is still queued or running
    for name in recipes:
        with suppress(UserError):  # The run was never submitted.
            job = find_job(str(folder / name))
            if job.executor == "slurm" and job.state():
                earlier[name] = job.id
                say(f"{name} is still job {job.id}.")
    new = [checked_submission("training", [str(recipes[name])], cluster) for name in recipes if name not in earlier]
    submitted: list[str] = []
    for number, submission in enumerate(new):
        # It waits for the whole lane, or else cancelling one job would set the next free too early.
        lane = submitted[number % jobs :: jobs]
        submit(replace(submission, cluster=_waiting_for([*earlier.values(), *lane], cluster)))
        submitted.append(find_job(submission.config.run.dir).id)


def _waiting_for(job_ids: list[str], cluster: Cluster) -> Cluster:
    """Adds a dependency on these jobs to the cluster's sbatch options, beside any that it has."""
    if not job_ids:
        return cluster
    dependency = ":".join(["afterany", *job_ids])
    if "dependency" in cluster.sbatch:
        dependency = f"{cluster.sbatch['dependency']},{dependency}"
    return cluster.model_copy(update={"sbatch": cluster.sbatch | {"dependency": dependency}})
