"""The disk that a run needs."""

import math
from dataclasses import dataclass

from megatron_alive.config.run_models import run_models
from megatron_alive.config.schema import CheckpointConfig, Config
from megatron_alive.models.adapters import count_adapter_parameters
from megatron_alive.models.architecture import Architecture
from megatron_alive.models.table import count_parameters
from megatron_alive.plan.workload import evaluation_turns, evaluations

DTYPE_BYTES = {"float32": 4, "bfloat16": 2}
# A master weight and Adam's two moments.
OPTIMIZER_BYTES = 12
# What one token takes in the records: as text, as an id, and for its log-probability.
TEXT_BYTES = 4
ID_BYTES = 6
LOGPROB_BYTES = 12


@dataclass(frozen=True)
class DiskNeeds:
    one_checkpoint: int
    checkpoints: int
    snapshots: int
    export: int
    best: int  # two copies, since the new one is whole before the old one goes
    records: int  # an estimate, from outputs of `plan.response_share` of their limits

    @property
    def total(self) -> int:
        return self.checkpoints + self.snapshots + self.export + self.best + self.records


def disk_needs(config: Config, architecture: Architecture) -> DiskNeeds:
    """Returns the most bytes that the run holds at once. A second model is taken to be of the same size."""
    checkpoint, steps = config.checkpoint, config.run.steps
    trained_models = [model for model in run_models(config) if model.trains]
    lora, dtype_bytes = config.lora.adapters, DTYPE_BYTES[config.model.dtype]
    whole = count_parameters(architecture) * len(trained_models)
    adapters = count_adapter_parameters(architecture, lora) * len(trained_models) if lora else 0
    saved = adapters or whole
    weights = saved * dtype_bytes
    with_optimizer = weights + saved * OPTIMIZER_BYTES
    if config.objective.has_slow_copy:
        with_optimizer += saved // len(trained_models) * DTYPE_BYTES["float32"]
    # The oldest is pruned only when the next is safe, so one more than `keep` exists for a while.
    checkpoints = min(_most_saves(checkpoint, steps), checkpoint.keep + 1)
    snapshots = steps // checkpoint.snapshot_every if checkpoint.snapshot_every else 0
    return DiskNeeds(
        one_checkpoint=with_optimizer,
        checkpoints=checkpoints * with_optimizer,
        snapshots=snapshots * weights,
        export=(whole + adapters) * dtype_bytes,
        best=2 * count_parameters(architecture) * dtype_bytes if config.holds_out else 0,
        records=steps * _record_bytes_per_step(config) + evaluations(config, steps) * _answer_bytes(config),
    )


def _most_saves(checkpoint: CheckpointConfig, steps: int) -> int:
    if checkpoint.minutes:  # A save by the clock can follow any step.
        return steps
    if checkpoint.every:
        return math.ceil(steps / checkpoint.every)
    return 0


def _answer_bytes(config: Config) -> int:
    turns = evaluation_turns(config)
    return sum(TEXT_BYTES * turn.outputs * (turn.prefix_tokens + turn.mean_tokens) for turn in turns)


def _record_bytes_per_step(config: Config) -> int:
    selfplay = config.selfplay
    solution_length = config.plan.response_share * config.prompts.solver.max_tokens
    review_length = config.plan.response_share * config.prompts.reviewer.max_tokens

    # `size` counts one solution of each document.
    episodes = min(config.run.episodes_kept, selfplay.documents_per_step)
    size = episodes * TEXT_BYTES * (solution_length + review_length)
    if config.run.record_samples:
        ids = 2 * config.data.max_tokens + 2 * solution_length + review_length
        size += selfplay.documents_per_step * (ID_BYTES * ids + LOGPROB_BYTES * solution_length)
    return int(selfplay.tasks_per_document * selfplay.solutions_per_task * size)
