"""What `alive plan --trace` predicts for an update, relative to the same update on this GPU."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import torch

from megatron_alive.actor.messages import Update
from megatron_alive.config.gpus import standard_name
from megatron_alive.models.architecture import read_architecture
from megatron_alive.plan.run import planned_run
from megatron_alive.plan.trace import trace_fullest
from megatron_alive.plan.tracing.rank import full_row
from tools.bench import updates
from tools.bench.figures import REPEATS, Figure, timed
from tools.bench.machine import ON_GPU
from tools.bench.ours import trainer_config, worker_here

# Updates of so many rows, and of one, tell a row's time from the optimizer's.
ROWS = 9


def measure(scratch: Path) -> Iterator[Figure]:
    if not ON_GPU:
        return
    work = updates.portion(scratch)
    gpu = standard_name(torch.cuda.get_device_name())
    config = trainer_config(work.model, "gpu", *updates.SETTINGS, *work.settings, f"plan.gpu={gpu}")
    run = planned_run(config, read_architecture(work.model))
    traced = trace_fullest(run, [0], updates.ROW_TOKENS)

    row = full_row(run, updates.ROW_TOKENS)
    # A traced row repeats a few ids, which a real router would all send to the same experts.
    ids = np.random.default_rng(0).integers(run.trainer.architecture.vocabulary, size=len(row.tokens))
    row = replace(row, tokens=ids.astype(row.tokens.dtype))
    worker = worker_here(config, work.model, scratch)

    def seconds(rows: int) -> float:
        update = Update([row] * rows, rows * len(row.tokens), importance_weights=True, compared_rows=rows)
        return timed(lambda: worker.step([update], 0, None))

    seconds(1)  # This one compiles.
    torch.cuda.reset_peak_memory_stats()
    one = median(seconds(1) for _ in range(REPEATS))
    peak = torch.cuda.max_memory_allocated()
    per_row = [(seconds(ROWS) - one) / (ROWS - 1) for _ in range(REPEATS)]
    rest = one - median(per_row)

    details = f"traced {traced.seconds:.4f} s, measured {median(per_row):.4f} s, for {traced.tokens:,} tokens"
    yield Figure("A row's traced time", [traced.seconds / real for real in per_row], "{:.2f}×", details=details)
    details = f"traced {traced.update_seconds:.4f} s, measured {rest:.4f} s"
    yield Figure("The optimizer's traced time", [traced.update_seconds / rest], "{:.2f}×", details=details)
    details = f"traced {traced.peak_bytes / 1e9:.2f} GB with {traced.kernels}, allocated {peak / 1e9:.2f} GB"
    yield Figure("The traced peak of memory", [traced.peak_bytes / peak], "{:.3f}×", details=details)
