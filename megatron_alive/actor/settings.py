"""All that a rank is told about the run. It knows the kinds of loss, and nothing of ALIVE's roles."""

from dataclasses import dataclass
from typing import Literal

from megatron_alive.config.schema import Config, OptimizerConfig, ParallelConfig
from megatron_alive.models.adapters import Lora


@dataclass(frozen=True)
class LossSettings:
    algorithm: Literal["grpo", "gspo"]  # the policy loss has a ratio for each token, or for each sequence
    clip_low: float
    clip_high: float
    temperature: float  # at which the samples of the policy loss were drawn
    float32_head: bool
    token_band: tuple[float, float] | None
    sequence_band: tuple[float, float] | None
    has_kl: bool  # some samples have a KL term, so the starting weights must be kept
    kl_cap: float | None
    slow_rate: float | None  # at which a slow copy follows the weights, if there is one
    load_balancing: float


@dataclass(frozen=True)
class ActorSettings:
    dtype: str
    parallel: ParallelConfig
    optimizer: OptimizerConfig
    loss: LossSettings
    lora: Lora | None
    seed: int
    row_tokens: int
    recompute: bool | Literal["auto"]
    kernels: str
    compile: bool | Literal["auto"]
    dispatcher: str
    overlap_communication: bool
    replay_routing: bool | Literal["sampler"]
    freeze_router: bool

    def compiles(self, on_gpu: bool) -> bool:
        return on_gpu if self.compile == "auto" else self.compile


def actor_settings(config: Config) -> ActorSettings:
    """Picks the actor's settings out of a run's."""
    objective = config.objective
    clip_low, clip_high = objective.clips
    loss = LossSettings(
        algorithm=objective.algorithm,
        clip_low=clip_low,
        clip_high=clip_high,
        temperature=config.selfplay.temperature,
        float32_head=config.model.float32_head,
        token_band=objective.token_band,
        sequence_band=objective.sequence_band,
        has_kl=objective.has_kl,
        kl_cap=objective.kl_cap,
        slow_rate=objective.slow_rate if objective.has_slow_copy else None,
        load_balancing=objective.load_balancing,
    )
    return ActorSettings(
        config.model.dtype,
        config.parallel,
        config.optimizer,
        loss,
        config.lora.adapters,
        config.run.seed,
        **config.actor.model_dump(exclude={"timeout_seconds"}),
    )
