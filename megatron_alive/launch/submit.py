"""The one way in which a training run, an evaluation, a smoke test or a sweep's run becomes a job."""

import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path

from megatron_alive.base.errors import UserError, collecting
from megatron_alive.base.terminal import say
from megatron_alive.launch.checks import checked_submission
from megatron_alive.launch.cluster import Cluster, read_cluster
from megatron_alive.launch.jobs import Job, check_jobs_file
from megatron_alive.launch.launcher import handed_to_nemo
from megatron_alive.launch.staging import stage
from megatron_alive.launch.submission import Kind, Submission
from megatron_alive.plan.gpus import DEFAULT_GPU


def launch(kind: Kind, settings: Sequence[str], cluster_file: str, dry_run: bool) -> int:
    problems: list[str] = []
    cluster = Cluster(executor="local")  # If the file is faulty, the settings are still checked, as in a dry run.
    with collecting(problems):
        cluster = read_cluster(cluster_file)
    with collecting(problems):
        submission = checked_submission(kind, settings, cluster, dry_run or bool(problems))
    if problems:
        raise UserError(*problems)
    return submit(submission, dry_run)


def submit(submission: Submission, dry_run: bool = False) -> int:
    """Starts the job. It waits for a local job or a smoke test and returns its exit status; otherwise it returns 0."""
    cluster = submission.cluster
    if not dry_run:
        check_jobs_file()
    with tempfile.TemporaryDirectory() as code:
        staged = stage(submission, Path(code), asks_slurm=not (dry_run and cluster.ssh.host))
        with handed_to_nemo(cluster, staged, dry_run) as receipt:
            if dry_run:
                _show(submission, *receipt["scripts"])
                return 0
            run_dir = submission.config.run.dir
            job = Job(receipt["id"], receipt["folder"], run_dir, cluster.executor, cluster.ssh.model_dump())
            job.remember()
            if cluster.is_local:
                for number in (signal.SIGINT, signal.SIGTERM):
                    signal.signal(number, lambda *_: job.cancel())
                return job.follow()
            say(f"Submitted job {job.id} on {staged['nodes']} node(s). Its results will be in {job.run}.")
            say(f"See `alive status {job.id}` and `alive logs {job.id}`; `alive cancel {job.id}` stops it.")
            return job.follow() if submission.kind == "smoke test" else 0


def _show(submission: Submission, outer_script: str, node_script: str = "") -> None:
    """Prints a dry run's script, and as comments what runs on which node, and for how long."""
    parallel, is_slurm = submission.config.parallel, not submission.cluster.is_local
    trains = submission.kind != "evaluation"
    lines = ["Each node runs:", *(f"  {line}" for line in node_script.splitlines())] if node_script else []
    if trains:
        layout = f"TP {parallel.tensor} × PP {parallel.pipeline} × DP {parallel.data}, EP {parallel.expert}"
        lines.append(f"The trainer: {layout}")
    if is_slurm:
        lines += [f"Node {node + 1}: {_processes(submission, node)}" for node in range(submission.placement.nodes)]
    if is_slurm and trains and submission.gpus_per_node:
        lines.append(_hours(submission))
    say("\n".join([outer_script, "", *(f"# {line}" for line in lines)]))


def _processes(submission: Submission, node: int) -> str:
    processes, described = submission.placement.on_node(node), []
    for model in dict.fromkeys(process.model for process in processes):
        own = [process for process in processes if process.model == model]
        parts = [f"{len(process.slots)} rank(s)" for process in own if process.kind == "trainer"]
        if servers := [process for process in own if process.kind == "server"]:
            parts.append(f"{len(servers)} server(s) of TP {len(servers[0].slots)}")
        described.append(" and ".join(parts) + (f" of the {model}" if model else ""))
    return "; ".join(described)


def _hours(submission: Submission) -> str:
    if not submission.plan:
        return "The hours are not estimated, since the model is out of reach here."
    gpus = submission.placement.nodes * submission.gpus_per_node
    card = (submission.config.plan.gpu or DEFAULT_GPU).upper()
    ends = submission.plan.hours_range or (submission.plan.hours or 0.0,)
    hours, gpu_hours = (
        " to ".join(f"{factor * end:,.{0 if end >= 10 else 2}f}" for end in ends) for factor in (1, gpus)
    )
    return (
        f"An estimated {hours} hours, or {gpu_hours} GPU-hours on {gpus} GPU(s), if those are {card}s. `alive plan` "
        "gives the basis, and --smoke measures it."
    )
