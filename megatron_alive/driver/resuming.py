"""Loads the newest intact checkpoint of a run into its actors."""

import time
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

from megatron_alive.base.atomic import remove_folder
from megatron_alive.base.errors import UserError
from megatron_alive.base.terminal import warn
from megatron_alive.checkpoint.lora_record import check_same_adapters
from megatron_alive.checkpoint.manifest import MANIFEST, DamagedCheckpoint, read_manifest, verify_checksums
from megatron_alive.config.schema import CheckpointConfig, Config
from megatron_alive.driver.policies import Policies
from megatron_alive.driver.sources import Progress
from megatron_alive.records.batch import AHEAD, Batch, read_ahead
from megatron_alive.records.budget import generated_tokens
from megatron_alive.records.folder import RunFolder, by_step
from megatron_alive.selfplay.trust import Evidence


@dataclass(frozen=True)
class Resumed:
    progress: Progress
    ahead: Batch | None = None  # the next step's batch, if the checkpoint holds it
    save_seconds: float | None = None  # how long the checkpoint took to write
    generated: float = 0  # the tokens that the steps up to `progress` have generated


def resume(config: Config, folder: RunFolder, policies: Policies) -> Resumed:
    """Passes over damaged checkpoints. Without any checkpoint, the run starts at step 0."""
    damaged = []
    for step, checkpoint in reversed(by_step(folder.checkpoints).items()):
        try:
            resumed = _load(config, step, checkpoint, policies)
        except DamagedCheckpoint as error:
            warn(str(error))
            damaged.append(checkpoint)
            continue
        for path in damaged:  # Under their old names, pruning would keep them in place of good ones.
            path.rename(path.with_name(f"{path.name}.damaged-{int(time.time())}"))
        trained = [line for line in folder.read_metrics() if line["step"] <= step]
        progress = replace(resumed.progress, evidence=reduce(Evidence.after, trained, Evidence()))
        return replace(resumed, progress=progress, generated=sum(map(generated_tokens, trained)))
    if damaged:
        advice = "Restore one, or move them away to start again."
        raise UserError(f"No checkpoint in {folder.checkpoints} is intact. {advice}")
    return Resumed(Progress())


def _load(config: Config, step: int, checkpoint: Path, policies: Policies) -> Resumed:
    for policy in policies.trained:
        assert policy.actor
        name = policy.name
        if not (checkpoint / name).exists():
            raise UserError(
                f"{checkpoint} has no {name} model, so this run cannot go on from it. Choose another run.dir."
            )
        manifest = read_manifest(checkpoint / name)  # This finds missing files before the ranks try to read them.
        if manifest.get("step") != step:
            raise DamagedCheckpoint(
                f"{checkpoint / name / MANIFEST} is damaged: its step is {manifest.get('step')}, not its folder's."
            )
        check_same_adapters(checkpoint / name, config.lora.adapters)
        verify_checksums(checkpoint / name, policy.actor.ranks.checksums(checkpoint / name))
    for policy in policies.trained:
        updates = _optimizer_updates(checkpoint / policy.name, config.actor.freeze_router, config.checkpoint)
        ranks = policies.take_turn(policy).ranks
        ranks.load(checkpoint / policy.name, updates)
        if not ranks.has_sound_weights():
            raise DamagedCheckpoint(f"{checkpoint / policy.name} is of no use: its weights have diverged.")

    if config.run.accept_changes and (checkpoint / AHEAD).exists():
        remove_folder(checkpoint / AHEAD)  # Other settings generated it, which a later resume could not tell.
    ahead = _batch_ahead(checkpoint, step, config.rollout.max_staleness)
    manifest = read_manifest(checkpoint)
    return Resumed(Progress(manifest["step"], manifest["documents"]), ahead, manifest["save_seconds"])


def _batch_ahead(checkpoint: Path, step: int, max_staleness: int) -> Batch | None:
    """Returns the next step's batch if the checkpoint holds it, unless it lags by more than is now allowed."""
    batch = read_ahead(checkpoint) if max_staleness else None
    if batch and any(step - sample.version > max_staleness for sample in batch.samples if sample.version is not None):
        return None
    return batch


def check_optimizer_state(checkpoint: Path, freeze_router: bool, settings: CheckpointConfig) -> str | None:
    """Returns what the checkpoint lacks of the optimizer's state, if anything. Raises unless that is allowed."""
    manifest = read_manifest(checkpoint)
    if manifest["updates"] is None:
        lacking = "any optimizer state"
    elif manifest["frozen_router"] and not freeze_router:
        lacking = "the optimizer's state for the routers, which were frozen"
    else:
        return None
    if not settings.allow_fresh_optimizer:
        raise UserError(f"{checkpoint} lacks {lacking}. To go on without, set checkpoint.allow_fresh_optimizer=true.")
    return lacking


def _optimizer_updates(checkpoint: Path, freeze_router: bool, settings: CheckpointConfig) -> int | None:
    """Returns how many updates the saved optimizer has made, or None if the optimizer must start afresh."""
    if lacking := check_optimizer_state(checkpoint, freeze_router, settings):
        warn(f"{checkpoint} lacks {lacking}, so the optimizer starts afresh.")
        return None
    return int(read_manifest(checkpoint)["updates"])
