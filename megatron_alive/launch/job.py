"""The program that each node of a job runs, in the submission's folder. The first node also runs the driver.

Only the driver decides when the job ends: the other nodes ignore signals, and leave when it has written its status.
"""

import json
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from pathlib import Path

import psutil

from megatron_alive.base.atomic import write_atomically
from megatron_alive.base.errors import GaveUp, UserError
from megatron_alive.base.exit_status import exit_status
from megatron_alive.base.key import KEY_VARIABLE, run_key
from megatron_alive.base.tasks import POLL_SECONDS
from megatron_alive.base.terminal import warn
from megatron_alive.config.variants import resolve
from megatron_alive.driver.inputs import do_without_torch
from megatron_alive.launch import node
from megatron_alive.launch.resources import Resources, Shortfall, find_shortfall, measured_resources
from megatron_alive.launch.smoke.run import COLLECTIVE, RUN_STAGES, SmokeTest, of_stage
from megatron_alive.launch.submission import Submission
from megatron_alive.process.agent import local_agent
from megatron_alive.process.machine import visible_gpus
from megatron_alive.process.placement import Placement, local_placement
from megatron_alive.records.folder import RunFolder
from megatron_alive.standalone.evaluate import evaluate
from megatron_alive.standalone.stages import train


def main() -> int:
    submission = Submission.read(Path())
    if submission.cluster.is_local:
        threading.Thread(target=_stop_with_parent, args=[int(os.environ["ALIVE_PARENT"])], daemon=True).start()
        _spare_imports(submission)
        return lead(partial(_work, submission, None, [measured_resources()]), Path("exit-0"))

    number = int(os.environ["SLURM_PROCID"])
    if not node.is_set_by_user("HF_HUB_OFFLINE", submission.cluster):
        os.environ["HF_HUB_OFFLINE"] = "1"
    write_atomically(attempts_file(f"resources-{number}"), json.dumps(asdict(measured_resources())).encode())
    if number == 0:
        _spare_imports(submission)
        return lead(partial(_drive, submission), attempts_file("exit"))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return exit_status(partial(_follow, submission, number))


def _spare_imports(submission: Submission) -> None:
    """Call it once the hub's variables are set. A smoke test compares with transformers' own model."""
    if submission.kind == "training":
        do_without_torch(submission.config)


def _attempt() -> str:
    """Returns how often Slurm has requeued this job."""
    return os.environ.get("SLURM_RESTART_COUNT", "0")


def attempts_file(name: str) -> Path:
    """Returns a file through which the nodes of this attempt talk."""
    return Path(f"{name}-{_attempt()}")


def _wait_for(*files: Path) -> None:
    """Returns when any of the files is there."""
    # Listing the folder refreshes a network file system's memory that a file was absent.
    while not set(files) & set(Path().iterdir()):
        time.sleep(POLL_SECONDS)


def lead(work: Callable[[], None], exit_file: Path) -> int:
    """Does the work, and writes its exit status to the file that the other nodes and the batch script watch."""
    status = 1
    try:
        status = exit_status(work)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        write_atomically(exit_file, f"{status}\n".encode())
    return status


def _work(
    submission: Submission, placement: Placement | None, got: list[Resources], shortfall: Shortfall | None = None
) -> None:
    """Does what the job is for. A local job has no `placement` yet."""
    config = submission.config
    if submission.kind == "smoke test":
        placement = placement or local_placement(resolve(config).models, config.rollout, visible_gpus())
        SmokeTest(config, placement, got, shortfall).run()
        return
    if shortfall and shortfall.is_severe and submission.gpus_per_node:  # They would be wasted.
        raise UserError(shortfall.message)
    if shortfall:
        warn(shortfall.message)
    if submission.kind == "evaluation":
        evaluate(config)
    else:
        train(config, placement)


def _drive(submission: Submission) -> None:
    """Does the work on the first node, beside that node's own agents."""
    got = []
    for number in range(submission.placement.nodes):
        _wait_for(file := attempts_file(f"resources-{number}"))  # Slurm ends the job if a node fails before that.
        got.append(Resources(**json.loads(file.read_bytes())))
    with ExitStack() as stack:
        placement = None
        if submission.kind == "evaluation":  # It has one node, and starts its servers as on any machine.
            os.environ.update(node.compile_caches(submission.cluster))
        else:
            stack.enter_context(_sharing_key(submission))
            placement = stack.enter_context(_agents(submission, 0))
        try:
            _work(submission, placement, got, find_shortfall(submission, got))
        except GaveUp:
            Path("given-up").write_text("The run gave up, so its job is not requeued.\n")  # The batch script looks.
            raise


@contextmanager
def _sharing_key(submission: Submission) -> Iterator[None]:
    """Hands the run's key to the other nodes, in a file that only this user can read."""
    if not (submission.config.rollout.urls or submission.config.constructor.urls):
        # Slurm keeps the submitting shell's variables on its disk, so the job makes a key of its own.
        os.environ.pop(KEY_VARIABLE, None)
    descriptor, private = tempfile.mkstemp(dir=".", prefix=".key")
    with os.fdopen(descriptor, "w") as file:
        file.write(run_key())
    shared = Path(private).replace(attempts_file(".key"))
    try:
        yield
    finally:
        shared.unlink()


def _follow(submission: Submission, number: int) -> None:
    """Waits for the driver's key, and then keeps this node's agents running until the driver has ended."""
    _wait_for(attempts_file(".key"), attempts_file("exit"))
    try:
        os.environ[KEY_VARIABLE] = attempts_file(".key").read_text()
    except FileNotFoundError:  # The driver has ended already.
        return
    with _agents(submission, number):
        _wait_for(attempts_file("exit"))


@contextmanager
def _agents(submission: Submission, number: int) -> Iterator[Placement]:
    """Starts a node's agents, which wait for the driver to tell them what to run. Yields the driver's placement."""
    cluster, folder = submission.cluster, RunFolder(submission.config.run.dir)
    interface, host = node.network(cluster, submission.placement.nodes)
    job_end = os.environ.get("ALIVE_JOB_END", "")  # from shell/requeue.sh
    job = f"{os.environ.get('SLURM_JOB_ID')}-{_attempt()}"
    placement = replace(submission.placement, host=host, job=job, ends_at=float(job_end) if job_end.isdigit() else None)
    shared = node.compile_caches(cluster)
    # A run on one node still needs the network if it publishes to servers that are elsewhere.
    if placement.nodes > 1 or cluster.interface or not submission.config.rollout.urls:
        shared |= node.network_environment(cluster, cluster.interface or interface)
    with ExitStack() as stack:
        stages = [placement]
        if submission.kind == "smoke test":
            stages = [of_stage(placement, stage) for stage in RUN_STAGES]
            meeting = folder.meeting(of_stage(placement, COLLECTIVE).job)
            stack.enter_context(local_agent(meeting / f"{COLLECTIVE}-{number}", host, shared))
        for process, stage in product(node.own_processes(placement, number, shared), stages):
            meeting = folder.of_model(process.model).meeting(stage.job)
            stack.enter_context(local_agent(meeting / process.name, host, process.environment))
        yield placement


def _stop_with_parent(parent: int) -> None:
    """Stops a local job if the command that launched it is gone."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    sys.exit(main())
