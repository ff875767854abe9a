"""The one way in which a training run, an evaluation, a smoke test or a sweep's run becomes a job."""

import signal
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from megatron_alive.base.errors import UserError, collecting
from megatron_alive.base.terminal import say
from megatron_alive.config.keys import with_values
from megatron_alive.config.schema import Config
from megatron_alive.launch.checks import submission_of
from megatron_alive.launch.cluster import Cluster, read_cluster
from megatron_alive.launch.jobs import Job, check_jobs_file
from megatron_alive.launch.launcher import handed_to_nemo
from megatron_alive.launch.layouts import describe_layout, served_weights, warn_of_unknown_hardware, with_layout
from megatron_alive.launch.staging import stage
from megatron_alive.launch.submission import Kind, Submission
from megatron_alive.plan.gpus import DEFAULT_GPU
from megatron_alive.plan.price import evaluation_price, run_price, total_price
from megatron_alive.process.machine import visible_gpus
from megatron_alive.records.folder import RunFolder


def launch(
    kind: Kind,
    config: Config,
    known_problems: Sequence[str],
    cluster_file: str,
    dry_run: bool,
    gpus: int | None = None,
    typed: Collection[str] = (),
) -> int:
    """With `gpus` it chooses the layout, but for the keys that the user `typed`."""
    problems: list[str] = []
    cluster = Cluster(executor="local")  # If the file is faulty, the settings are still checked, as in a dry run.
    with collecting(problems):
        cluster = read_cluster(cluster_file)
    if gpus is not None:
        if problems or known_problems:  # The other checks would be of the layout that is to be replaced.
            raise UserError(*problems, *known_problems)
        config = with_layout(config, gpus, cluster, typed)
        say(f"{'# ' if dry_run else ''}The layout for --gpus {gpus} takes {describe_layout(config)}.")
        warn_of_unknown_hardware(config, cluster, typed)
    with collecting(problems):
        submission = submission_of(kind, config, known_problems, cluster, dry_run or bool(problems), typed)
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
    """Prints a dry run's script, and as comments what runs on which node, and at what price."""
    parallel, is_slurm = submission.config.parallel, not submission.cluster.is_local
    trains = submission.kind != "evaluation"
    lines = ["Each node runs:", *(f"  {line}" for line in node_script.splitlines())] if node_script else []
    if trains:
        layout = f"TP {parallel.tensor} × PP {parallel.pipeline} × DP {parallel.data}, EP {parallel.expert}"
        lines.append(f"The trainer: {layout}")
    if is_slurm:
        lines += [f"Node {node + 1}: {_processes(submission, node)}" for node in range(submission.placement.nodes)]
    if submission.gpus_per_node if is_slurm else visible_gpus():
        lines += _price(submission)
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


def _price(submission: Submission) -> list[str]:
    """Returns what the work that is left will cost, and what that estimate rests on."""
    config = submission.config
    try:
        if submission.kind == "evaluation":
            each = (with_values(config, {"model.path": name, "rollout.urls": []}) for name in served_weights(config))
            prices = [evaluation_price(own) for own in each]
        else:
            prices = [run_price(config, after_step=RunFolder(config.run.dir).saved_step())]
    except UserError:
        return ["The price is not estimated, since the model is out of reach here."]
    if not prices:  # A running server answers.
        return []
    price, card = replace(total_price(prices), gpus=prices[0].gpus), (config.plan.gpu or DEFAULT_GPU).upper()
    whose = "The real run's" if submission.kind == "smoke test" else "The"
    heading = f"{whose} estimate of GPU-hours on {price.gpus} GPU(s), if those are {card}s"
    return [f"{heading}: {price.describe()}.", *price.basis]
