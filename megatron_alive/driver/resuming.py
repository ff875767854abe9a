"""Checks that a run may go on from what is in its folder, and loads the newest intact checkpoint into its actors."""

import json
import time
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

from megatron_alive.base.atomic import remove_folder
from megatron_alive.base.errors import UserError
from megatron_alive.base.terminal import warn
from megatron_alive.checkpoint.lora_record import check_same_adapters
from megatron_alive.checkpoint.manifest import MANIFEST, DamagedCheckpoint, read_manifest, verify_checksums
from megatron_alive.config.keys import DEFAULTS, flatten
from megatron_alive.config.schema import CheckpointConfig, Config
from megatron_alive.driver.earlier_reading import is_only_read_anew
from megatron_alive.driver.inputs import Inputs
from megatron_alive.driver.policies import Policies
from megatron_alive.driver.sources import Progress
from megatron_alive.records.batch import AHEAD, Batch, read_ahead
from megatron_alive.records.folder import Budget, RunFolder, by_step, generated_tokens
from megatron_alive.records.saved_config import Change, began_in_format_1, find_changes, read_saved_settings
from megatron_alive.selfplay.trust import Evidence

LAYOUT = "parallel.", "actor.row_tokens", "rollout.servers", "rollout.tensor", "rollout.colocate"


@dataclass(frozen=True)
class Resumed:
    progress: Progress
    ahead: Batch | None = None  # the next step's batch, if the checkpoint holds it
    save_seconds: float | None = None  # how long the checkpoint took to write


def check_earlier_run(inputs: Inputs) -> None:
    """Refuses to go on from the run that is in the folder, where that would be wrong or would lose its results."""
    folder = inputs.folder
    changes = find_changes(folder, inputs.config, inputs.fingerprints)
    if folder.has_begun() and inputs.corpus and is_only_read_anew(inputs.corpus, inputs.config.data, folder):
        warn("This release reads the corpus's files differently. The run goes on with the new reading of them.")
        changes = [change for change in changes if change.key != "corpus"]
    if any(map(inputs.policy.folder.is_relative_to, (folder.export, folder.best, folder.checkpoints))):
        raise UserError(
            f"model.path is inside run.dir ({folder.path}), where it would be replaced. Choose another run.dir."
        )
    if folder.saved_step() or folder.exported_step():
        _check_changes(changes, folder, inputs.config.run.accept_changes)
        _check_budget(folder, inputs.budget)
        _warn_of_new_turns(inputs.config, folder)
        return
    if folder.has_staged_warmup():
        # Nothing has learnt from the teacher yet. Of its settings, only this one shapes what was generated.
        relevant = [c for c in changes if not c.key.startswith("teacher.") or c.key == "teacher.reviews_per_step"]
        _check_changes(relevant, folder, inputs.config.run.accept_changes)
    if folder.read_metrics():
        warn("The earlier attempt in this folder saved no checkpoint. Starting again; its records move to logs/.")


def _warn_of_new_turns(config: Config, folder: RunFolder) -> None:
    """The GPU recipes were not always colocated, so the same command may now need much more host memory."""
    saved, now = read_saved_settings(folder), flatten(config.model_dump(mode="json"))
    if config.rollout.colocate and not saved.get("rollout.colocate") and began_in_format_1(folder):
        earlier = {key: saved.get(key, DEFAULTS[key]) for key in now if key.startswith(LAYOUT)}
        settings = [f"{key}={json.dumps(value)}" for key, value in earlier.items() if value != now[key]]
        warn(
            f"{folder.path} goes on colocated, which it was not. That needs more host memory, which `alive plan` "
            f"estimates. To keep its layout, add: {' '.join(settings)}"
        )


def _check_changes(changes: list[Change], folder: RunFolder, accept_changes: bool) -> None:
    messages = [change.message for change in changes]
    if messages and not accept_changes:
        advice = "Choose another run.dir, or set run.accept_changes=true to resume all the same."
        raise UserError(f"{folder.path} holds a run that differs from this one. {advice}", *messages)
    for message in messages:
        warn(message)


def _check_budget(folder: RunFolder, budget: Budget) -> None:
    saved, exported = folder.saved_step(), folder.exported_step()
    reached, final = max(saved, exported), budget.final_step(folder.read_metrics())
    if reached > budget.steps:
        raise UserError(f"run.steps is {budget.steps}, but {folder.path} has reached step {reached}.")
    if reached > final:
        raise UserError(f"run.tokens is {budget.tokens}, but the run in {folder.path} has gone past that.")
    if saved < exported < final:
        raise UserError(
            f"{folder.path} finished at step {exported} without a checkpoint, so it cannot go on. "
            f"Choose another run.dir; model.path={folder.export} starts from its weights."
        )


def resume(
    folder: RunFolder, policies: Policies, settings: CheckpointConfig, max_staleness: int, has_changed: bool
) -> Resumed:
    """Passes over damaged checkpoints. Without any checkpoint, the run starts at step 0."""
    damaged = []
    for step, checkpoint in reversed(by_step(folder.checkpoints).items()):
        try:
            _load(step, checkpoint, policies, settings)
        except DamagedCheckpoint as error:
            warn(str(error))
            damaged.append(checkpoint)
            continue
        for path in damaged:  # Under their old names, pruning would keep them in place of good ones.
            path.rename(path.with_name(f"{path.name}.damaged-{int(time.time())}"))
        if has_changed and (checkpoint / AHEAD).exists():
            remove_folder(checkpoint / AHEAD)  # Other settings generated it, which a later resume could not tell.
        manifest, trained = read_manifest(checkpoint), [line for line in folder.read_metrics() if line["step"] <= step]
        evidence, generated = reduce(Evidence.after, trained, Evidence()), sum(map(generated_tokens, trained))
        progress = Progress(step, manifest["documents"], evidence, generated)
        return Resumed(progress, _batch_ahead(checkpoint, step, max_staleness), manifest["save_seconds"])
    if damaged:
        advice = "Restore one, or move them away to start again."
        raise UserError(f"No checkpoint in {folder.checkpoints} is intact. {advice}")
    return Resumed(Progress())


def _load(step: int, checkpoint: Path, policies: Policies, settings: CheckpointConfig) -> None:
    for policy in policies.trained:
        saved = checkpoint / policy.name
        if not saved.exists():
            raise UserError(
                f"{checkpoint} has no {policy.name} model, so this run cannot go on from it. Choose another run.dir."
            )
        found = read_manifest(saved).get("step")  # This finds missing files before the ranks try to read them.
        if found != step:
            raise DamagedCheckpoint(f"{saved / MANIFEST} is damaged: its step is {found}, not its folder's.")
        check_same_adapters(saved, policy.ranks.settings.lora)
        verify_checksums(saved, policy.ranks.checksums(saved))
    for policy in policies.trained:
        saved = checkpoint / policy.name
        if lacking := check_optimizer_state(saved, policy.ranks.settings.freeze_router, settings):
            warn(f"{saved} lacks {lacking}, so the optimizer starts afresh.")
        ranks = policies.take_turn(policy).ranks
        ranks.load(saved, None if lacking else read_manifest(saved)["updates"])
        if not ranks.has_sound_weights():
            raise DamagedCheckpoint(f"{saved} is of no use: its weights have diverged.")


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
