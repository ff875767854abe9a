"""`alive plan --trace`: what an update takes on a GPU, from running the real trainer on shapes alone."""

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from megatron_alive.base.errors import RunError
from megatron_alive.plan.run import Layers, PlannedRun, transformer_engine_folder

RANK_MODULE = "megatron_alive.plan.tracing.rank"
# No GPU is touched where there is one, and nothing is compiled.
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONWARNINGS": "ignore",
}


@dataclass(frozen=True)
class Trace:
    """What one full row costs one rank, forward and backward with its loss. Times are modelled, and not measured."""

    gpu: str
    kernels: str
    stage: int
    tokens: int
    flops: int  # of products and attention, as run, so with recomputation
    launches: int
    host_syncs: int
    seconds: float  # without collectives
    exchange_seconds: float  # the row's collectives
    update_seconds: float  # once an update, with its collectives: summing gradients, and the optimizer's step
    peak_bytes: int  # with the weights, gradients and optimizer
    layers: Layers


def trace_fullest(run: PlannedRun, stages: Collection[int], tokens: int) -> Trace:
    """Traces a rank of each of these pipeline stages, and returns the one that takes the most memory.

    It follows the planned layers, or torch's if those are Transformer Engine's and its Python is not here.
    """
    engine = transformer_engine_folder() if run.trainer.layers == "transformer_engine" else None

    def trace(stage: int) -> Trace:
        rank = subprocess.run(
            [sys.executable, "-P", "-m", RANK_MODULE],
            input=pickle.dumps((run, stage, tokens, engine)),
            env=os.environ | ENVIRONMENT,
            capture_output=True,
        )
        if rank.returncode:
            log = rank.stderr.decode(errors="replace").strip() or f"it ended with status {rank.returncode}"
            remedy = "\nWith actor.kernels=torch, it traces torch's layers." if engine else ""
            raise RunError(f"The trace of pipeline stage {stage} failed: {log.splitlines()[-1]}{remedy}\n\n{log}")
        return Trace(**json.loads(rank.stdout.splitlines()[-1]))

    with ThreadPoolExecutor(len(stages)) as pool:
        return max(pool.map(trace, stages), key=lambda result: result.peak_bytes)
