"""Qwen3-30B-A3B with GSPO on four nodes of eight 80 GB GPUs, which train and generate in turns.

Fill in the executor. Then, on a login node:

    alive prepare qwen3-30b-a3b-base data.path=/shared/corpus.jsonl
    alive nemo-run examples/nemo_run_30b.py data.path=/shared/corpus.jsonl run.dir=/shared/runs/30b
"""

import sys

import nemo_run as run

from megatron_alive.launch.nemo import add_training

executor = run.SlurmExecutor(
    account="your_account",
    partition="batch",
    time="04:00:00",  # The job requeues itself for as long as the run advances.
    signal="TERM@300",
    gpus_per_node=8,  # With the recipe's 32 GPUs, this makes four nodes.
    exclusive=True,
    mem="0",
    container_image="/shared/images/megatron-alive.sqsh",
    container_mounts=["/shared:/shared"],
    # From outside the cluster: run.SSHTunnel(host=..., user=..., job_dir="/shared/you/nemo_run")
    tunnel=run.LocalTunnel(job_dir=""),
)

with run.Experiment("alive-30b") as experiment:
    add_training(experiment, executor, "qwen3-30b-a3b-base", *sys.argv[1:])
    experiment.run(detach=True)
