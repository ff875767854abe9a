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
from dataclasses import asdict
from functools import partial
from itertools import product
from pathlib import Path

import psutil

from megatron_alive.base.atomic import write_atomically
from megatron_alive.base.errors import GaveUp, UserError
from megatron_alive.base.exit_status import exit_status
from megatron_alive.base.key import KEY_VARIABLE, run_key
from megatron_alive.base.terminal import warn
from megatron_alive.config.schema import Config
from megatron_alive.driver.standalone_eval import evaluate
from megatron_alive.driver.train import train_at
from megatron_alive.launch.cluster import job_sharing, place
from megatron_alive.launch.node import compile_caches, is_set_by_user, network, network_environment, programs
from megatron_alive.launch.resources import REMEDY, Resources, measured_resources, needs_of_each_node, shortfall
from megatron_alive.launch.smoke.run import COLLECTIVE, STAGES, Site, smoke_test
from megatron_alive.launch.submission import Submission
from megatron_alive.process.agent import local_agent
from megatron_alive.process.machine import process_environment, visible_gpus
from megatron_alive.process.placement import Placement, job_placement, local_placement
from megatron_alive.records.folder import RunFolder

POLL_SECONDS = 0.5
TRAINING = "training"  # the one stage of a job that is no smoke test


def main() -> int:
    submission = Submission.read(Path())
    if submission.cluster.executor == "local":
        return _lead(Path("exit-0"), partial(_run_locally, submission, int(os.environ["ALIVE_PARENT"])))

    exit_file = Path(f"exit-{_restart_count()}")
    key_file = Path(f".key-{_restart_count()}")
    if not is_set_by_user("HF_HUB_OFFLINE", submission.cluster):
        os.environ["HF_HUB_OFFLINE"] = "1"
    write_atomically(
        _resources_file(int(os.environ["SLURM_PROCID"])), json.dumps(asdict(measured_resources())).encode()
    )
    if submission.evaluates:
        return _lead(exit_file, partial(_in_enough_room, submission, _evaluate))
    if os.environ["SLURM_PROCID"] == "0":
        if not (submission.config.rollout.urls or submission.config.constructor.urls):
            # Slurm keeps the submitting shell's variables on its disk, so the job makes a key of its own.
            os.environ.pop(KEY_VARIABLE, None)
        _share_key(key_file)
        try:
            return _lead(
                exit_file,
                partial(_smoke, submission) if submission.smoke else partial(_in_enough_room, submission, _drive),
            )
        finally:
            key_file.unlink()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return exit_status(partial(_follow, submission, key_file, exit_file))


def _restart_count() -> str:
    """Returns how often Slurm has requeued this job."""
    return os.environ.get("SLURM_RESTART_COUNT", "0")


def _lead(exit_file: Path, work: partial[None]) -> int:
    """Does the work, and writes its exit status to the file that the other nodes and the batch script watch."""
    status = 1
    try:
        status = exit_status(work)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        write_atomically(exit_file, f"{status}\n".encode())
    return status


def _share_key(path: Path) -> None:
    """Hands the run's key to the other nodes, in a file that only this user can read. It goes when the job ends."""
    descriptor, private = tempfile.mkstemp(dir=path.parent, prefix=path.name)
    with os.fdopen(descriptor, "w") as file:
        file.write(run_key())
    Path(private).replace(path)


def _resources_file(node: int) -> Path:
    return Path(f"resources-{_restart_count()}-{node}.json")


def _resources_of_each_node(submission: Submission) -> list[Resources]:
    """Waits until every node has said what it got. Slurm ends the job if one of them fails before that."""
    files = [_resources_file(node) for node in range(len(submission.machines()))]
    while not all(map(_has_appeared, files)):
        time.sleep(POLL_SECONDS)
    return [Resources(**json.loads(file.read_bytes())) for file in files]


def _in_enough_room(submission: Submission, work: Callable[[Submission], None]) -> None:
    """Does the work, unless the nodes got so few cores or so little memory that their GPUs would be wasted."""
    got, needs = _resources_of_each_node(submission), needs_of_each_node(submission)
    if submission.cluster.gpus_per_node and (problem := shortfall(got, [own.least for own in needs])):
        raise UserError(f"{problem} {REMEDY}")
    if problem := shortfall(got, [own.wanted for own in needs]):
        warn(f"{problem} {REMEDY}")
    work(submission)


def _evaluate(submission: Submission) -> None:
    os.environ.update(compile_caches(submission.cluster))  # The servers inherit them.
    evaluate(submission.config)


def _drive(submission: Submission) -> None:
    """Runs the driver on the first node, beside that node's own agents."""
    with _agents(submission):
        try:
            train_at(_placement(submission, TRAINING), submission.config)
        except GaveUp:
            Path("given-up").write_text("The run gave up, so its job is not requeued.\n")  # The batch script looks.
            raise


def _smoke(submission: Submission) -> None:
    gpus = submission.gpus_per_machine()
    resources, needs = _resources_of_each_node(submission), needs_of_each_node(submission)
    with _agents(submission):
        smoke_test(submission.config, Site(partial(_placement, submission), resources, needs, gpus, {}))


def _placement(submission: Submission, stage: str) -> Placement:
    config, cluster = submission.config, submission.cluster
    nodes = place(config, cluster)
    _, host = network(cluster, len(submission.machines()))
    job_end = os.environ.get("ALIVE_JOB_END", "")
    ends_at = float(job_end) if job_end.isdigit() and not submission.smoke else None
    return job_placement(nodes, job_sharing(config, cluster), host, _job_name(stage), ends_at)


def _follow(submission: Submission, key_file: Path, exit_file: Path) -> None:
    """Waits for the driver's key, and then keeps this node's agents running until the driver has ended."""
    while not _has_appeared(key_file):
        if _has_appeared(exit_file):
            return
        time.sleep(POLL_SECONDS)
    with suppress(FileNotFoundError):
        os.environ[KEY_VARIABLE] = key_file.read_text()
    with _agents(submission):
        while not _has_appeared(exit_file):
            time.sleep(POLL_SECONDS)


def _has_appeared(path: Path) -> bool:
    # Listing the folder refreshes a network file system's memory that a file was absent.
    return path in Path().iterdir()


def _job_name(stage: str) -> str:
    """Names one stage of this attempt of the job. Each has agents of its own."""
    return f"{os.environ.get('SLURM_JOB_ID')}-{_restart_count()}-{stage}"


@contextmanager
def _agents(submission: Submission) -> Iterator[None]:
    """Starts this node's agents, which wait for the driver to tell them what to run."""
    cluster = submission.cluster
    machines = submission.machines()
    interface, host = network(cluster, len(machines))
    shared = compile_caches(cluster)
    # A run on one node still needs the network if it publishes to servers that are elsewhere.
    if len(machines) > 1 or cluster.interface or not submission.config.rollout.urls:
        shared |= network_environment(cluster, cluster.interface or interface)
    number = int(os.environ["SLURM_PROCID"])
    stages = [stage for stage in STAGES if stage != COLLECTIVE] if submission.smoke else [TRAINING]
    with ExitStack() as stack:
        if submission.smoke:
            meeting = RunFolder(submission.config.run.dir).meeting(_job_name(COLLECTIVE))
            stack.enter_context(local_agent(meeting / f"{COLLECTIVE}-{number}", host, shared))
        for node, job in product(machines[number], map(_job_name, stages)):
            folder = RunFolder(submission.config.run.dir).of_model(node.model)
            for name, environment in programs(node, cluster, visible_gpus()).items():
                stack.enter_context(local_agent(folder.meeting(job) / name, host, shared | environment))
        yield


def _run_locally(submission: Submission, parent: int) -> None:
    """Runs the job in this process, and stops it if the command that launched it is gone."""

    def stop_with_parent() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(parent)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)

    write_atomically(Path("pid"), str(os.getpid()).encode())
    threading.Thread(target=stop_with_parent, daemon=True).start()
    if submission.evaluates:
        evaluate(submission.config)
    elif submission.smoke:
        smoke_test(submission.config, _this_machine(submission.config))
    else:
        train_at(None, submission.config)


def _this_machine(config: Config) -> Site:
    placement = local_placement(config, visible_gpus())
    environments = [own for model in placement.models.values() for own in model.trainers + model.servers]
    gpus = sorted({gpu for own in environments for gpu in own.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu})
    environment = process_environment(gpus, 1) | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return Site(lambda _stage: placement, [measured_resources()], [], len(gpus), environment)


if __name__ == "__main__":
    sys.exit(main())
