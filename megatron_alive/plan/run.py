"""What a plan knows of a run, resolved from its settings once. The search for layouts varies its parts."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from megatron_alive.actor.settings import ActorSettings, actor_settings
from megatron_alive.base.errors import UserError, collecting
from megatron_alive.config.gpus import find_card
from megatron_alive.config.layout import architecture_problems, stage_layers, stage_ranges
from megatron_alive.config.schema import Config, PlanConfig, RolloutConfig
from megatron_alive.config.serving import speculation
from megatron_alive.config.variants import RunModel, resolve
from megatron_alive.models.architecture import Architecture
from megatron_alive.plan.cache import CacheLayout, cache_layout
from megatron_alive.plan.disk import DTYPE_BYTES, DiskNeeds, disk_needs, untrained_bytes
from megatron_alive.plan.gpus import DEFAULT_GPU, Speeds, speeds
from megatron_alive.plan.lengths import End, Lengths
from megatron_alive.plan.measured import recall
from megatron_alive.plan.shipped_models import planned_model
from megatron_alive.plan.workload import Workload, run_workload
from megatron_alive.process.placement import Placement, decide_sharing, place
from megatron_alive.selfplay.lengths import context_problems, longest_sequences, rough_template_tokens

# Whose layers a trainer has. They keep different tensors for the backward pass.
Layers = Literal["transformer_engine", "torch"]
# `make setup` puts Transformer Engine's Python there, without its kernels, and off the path on which Megatron looks.
SET_UP_FOLDER = Path(sys.prefix) / "transformer-engine"


@dataclass(frozen=True)
class TrainerSetup:
    """All that decides a rank's memory."""

    actor: ActorSettings
    architecture: Architecture
    layers: Layers
    longest_sequence: int
    bucket_bytes: int  # of the weight sync

    @property
    def dtype_bytes(self) -> int:
        return DTYPE_BYTES[self.actor.dtype]

    @property
    def stage_layers(self) -> list[int]:
        return stage_layers(self.architecture.layers, self.actor.parallel.pipeline)

    @property
    def stage_ranges(self) -> list[range]:
        return stage_ranges(self.architecture.layers, self.actor.parallel.pipeline)

    @property
    def row_tokens(self) -> int:
        """Returns the tokens of the longest row. A sequence that exceeds `actor.row_tokens` gets one of its own."""
        return max(self.actor.row_tokens, self.longest_sequence)


@dataclass(frozen=True)
class PlannedRun:
    """A second model is taken to be of the policy's size."""

    config: Config  # as it was given; the layout is in the other fields
    trainer: TrainerSetup
    models: tuple[RunModel, ...]
    placement: Placement  # on nodes of `plan.gpus_per_node` GPUs
    lengths: Lengths
    workloads: dict[End, Workload]
    workload: Workload  # the one that is timed; at first that of the middle of the range
    disk: DiskNeeds
    rollout: RolloutConfig
    hardware: PlanConfig

    @property
    def gpu_bytes(self) -> int | None:
        return find_card(self.hardware.gpu).bytes if self.hardware.gpu else None

    @property
    def speeds(self) -> Speeds:
        return speeds(self.hardware.gpu or DEFAULT_GPU, self.hardware.gpus_per_node)

    @property
    def cache(self) -> CacheLayout:
        return cache_layout(self.trainer.architecture, self.rollout.tensor, self.trainer.dtype_bytes)

    @property
    def speculative_tokens(self) -> int:
        return int(speculation(self.rollout).get("num_speculative_tokens", 0))

    @property
    def accepted_share(self) -> float:
        """Returns the share of generated tokens that are accepted guesses. Each pass also samples one of its own."""
        return min(self.hardware.accepted_share or 0.0, self.speculative_tokens / (self.speculative_tokens + 1))

    @property
    def gpus(self) -> int:
        """Returns how many GPUs the run takes from the first on, with any that it leaves unused in between."""
        slots = self.hardware.gpus_per_node
        return max(process.node * slots + process.slots.stop for process in self.placement.processes)

    @property
    def charged_gpus(self) -> int:
        if self.hardware.exclusive:
            return self.placement.nodes * self.hardware.gpus_per_node
        return self.placement.held_slots

    @property
    def gpus_of_each_side(self) -> tuple[int, int]:
        """Returns how many GPUs the trainers take, and how many the servers, with those that are running already."""
        together = max if self.placement.sharing.colocated else sum
        ranks = together([model.ranks for model in self.models])
        servers = together([model.servers + len(model.given_urls) for model in self.models])
        return ranks, servers * self.rollout.tensor


def trainer_setup(config: Config, architecture: Architecture) -> TrainerSetup:
    lengths = longest_sequences(config.prompts, config.data.max_tokens, rough_template_tokens(config.prompts))
    layers = planned_layers(config.actor.kernels)
    bucket_bytes = int(config.rollout.bucket_mb * 2**20)
    return TrainerSetup(actor_settings(config), architecture, layers, max(lengths.values()), bucket_bytes)


def checked_run(config: Config, known_problems: Sequence[str] = ()) -> PlannedRun:
    """Resolves the settings, or raises one UserError with `known_problems` and all the others that it finds."""
    problems = list(known_problems)
    with collecting(problems):
        decide_sharing(resolve(config).models, config.rollout, on_gpu=True)
    with collecting(problems):
        if config.model.path:
            architecture, carried_bytes = planned_model(config.model.path)
            server_tensor = config.rollout.tensor if config.generates else None
            lora = config.lora.adapters
            problems += architecture_problems(config.parallel, lora, server_tensor, architecture, config.rollout)
            if not config.run.replay:
                prompts, document_tokens = config.prompts, config.data.max_tokens
                longest = longest_sequences(prompts, document_tokens, rough_template_tokens(prompts))
                problems += context_problems(prompts, document_tokens, longest, architecture.context)
    if problems:
        raise UserError(*problems)
    return planned_run(config, architecture, carried_bytes)


def planned_run(
    config: Config, architecture: Architecture, carried_bytes: int = 0, models: tuple[RunModel, ...] = ()
) -> PlannedRun:
    """`models` take the place of the run's own, for a job that only serves."""
    models, rollout = models or resolve(config).models, config.rollout
    lengths = Lengths(config.plan, recall(config))
    workloads = {end: run_workload(config, replace(lengths, end=end)) for end in End}
    return PlannedRun(
        config=config,
        trainer=trainer_setup(config, architecture),
        models=models,
        placement=place(models, rollout, config.plan.gpus_per_node, decide_sharing(models, rollout, on_gpu=True)),
        lengths=lengths,
        workloads=workloads,
        workload=workloads[End.MIDDLE],
        disk=disk_needs(config, architecture, untrained_bytes(config, architecture, carried_bytes)),
        rollout=rollout,
        hardware=config.plan,
    )


def planned_layers(kernels: Layers | Literal["auto"]) -> Layers:
    """Returns the layers that `actor.kernels` asks for. For `auto`, those that a run from this environment takes."""
    if kernels == "auto":
        return "transformer_engine" if _installed_folder() else "torch"
    return kernels


def transformer_engine_folder() -> Path | None:
    """Returns the folder that holds its Python package, if there is one. Nothing is imported."""
    return _installed_folder() or (SET_UP_FOLDER if SET_UP_FOLDER.is_dir() else None)


@cache
def _installed_folder() -> Path | None:
    package = find_spec("transformer_engine")
    return Path(package.origin).parents[1] if package and package.origin else None
