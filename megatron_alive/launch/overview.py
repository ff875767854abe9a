"""What a dry run says below the scripts: what runs on which node, and for how long."""

from megatron_alive.base.errors import UserError
from megatron_alive.launch.submission import Submission
from megatron_alive.plan.estimate import make_plan
from megatron_alive.plan.gpus import DEFAULT_GPU
from megatron_alive.process.placement import Node


def describe_job(submission: Submission) -> list[str]:
    config, cluster = submission.config, submission.cluster
    lines = []
    if not submission.evaluates:
        parallel = config.parallel
        lines.append(
            f"The trainer: TP {parallel.tensor} × PP {parallel.pipeline} × DP {parallel.data}, EP {parallel.expert}"
        )
    if cluster.executor != "slurm":
        return lines
    machines = submission.machines()
    for number, machine in enumerate(machines, start=1):
        lines.append(f"Node {number}: {'; '.join(_processes(node, config.rollout.tensor) for node in machine)}")
    if cluster.gpus_per_node and not submission.evaluates:
        lines.append(_hours(submission, len(machines) * submission.gpus_per_machine()))
    return lines


def _processes(node: Node, tensor: int) -> str:
    parts = [f"{len(node.trainer)} rank(s)"] if node.trainer else []
    if node.servers:
        parts.append(f"{len(node.servers)} server(s) of TP {tensor}")
    return " and ".join(parts) + (f" of the {node.model}" if node.model else "")


def _hours(submission: Submission, gpus: int) -> str:
    try:
        plan = make_plan(submission.config)
    except UserError:
        return "The hours are not estimated, since the model is out of reach here."
    card = (submission.config.plan.gpu or DEFAULT_GPU).upper()
    ends = plan.hours_range or (plan.hours or 0.0,)
    hours, gpu_hours = (
        " to ".join(f"{factor * end:,.{0 if end >= 10 else 2}f}" for end in ends) for factor in (1, gpus)
    )
    return (
        f"An estimated {hours} hours, or {gpu_hours} GPU-hours on {gpus} GPU(s), if those are {card}s. `alive plan` "
        "gives the basis, and --smoke measures it."
    )
