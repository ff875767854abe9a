"""Refuses to go on from the run that is in a folder, where that would be wrong or would lose its results."""

from megatron_alive.base.errors import UserError
from megatron_alive.base.terminal import warn
from megatron_alive.driver.earlier_reading import is_only_read_anew
from megatron_alive.driver.inputs import Inputs
from megatron_alive.records.budget import Budget
from megatron_alive.records.folder import RunFolder
from megatron_alive.records.saved_config import Change, find_changes


def check_earlier_run(inputs: Inputs, folder: RunFolder, budget: Budget) -> None:
    changes = find_changes(folder, inputs.config, inputs.fingerprints)
    if folder.has_begun() and inputs.corpus and is_only_read_anew(inputs.corpus, inputs.config, folder):
        warn("This release reads the corpus's files differently. The run goes on with the new reading of them.")
        changes = [change for change in changes if change.key != "corpus"]
    if any(
        inputs.policy.folder.is_relative_to(weights) for weights in (folder.export, folder.best, folder.checkpoints)
    ):
        raise UserError(
            f"model.path is inside run.dir ({folder.path}), where it would be replaced. Choose another run.dir."
        )
    if folder.saved_step() or folder.exported_step():
        _check_changes(changes, folder, inputs.config.run.accept_changes)
        _check_budget(folder, budget)
        return
    if folder.has_staged_warmup():
        # Nothing has learnt from the teacher yet. Of its settings, only this one shapes what was generated.
        relevant = [c for c in changes if not c.key.startswith("teacher.") or c.key == "teacher.reviews_per_step"]
        _check_changes(relevant, folder, inputs.config.run.accept_changes)
    if folder.read_metrics():
        warn("The earlier attempt in this folder saved no checkpoint. Starting again; its records move to logs/.")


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
