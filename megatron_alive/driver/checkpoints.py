"""Saves a run's checkpoints and snapshots when they are due, prunes old ones, and exports the final weights."""

import shutil
import threading
import time
from pathlib import Path

from megatron_alive.base.atomic import atomic_folder, remove_folder
from megatron_alive.base.disk import explaining_a_full_disk
from megatron_alive.base.errors import UserError
from megatron_alive.base.stop import Stop
from megatron_alive.base.tasks import in_thread
from megatron_alive.checkpoint.assets import add_stop_ids, copy_assets
from megatron_alive.checkpoint.carried import carry
from megatron_alive.checkpoint.manifest import EXPORTED_STEP, write_manifest
from megatron_alive.config.schema import CheckpointConfig
from megatron_alive.driver.inputs import ModelInputs
from megatron_alive.driver.policies import Policies, Policy
from megatron_alive.driver.sources import Progress
from megatron_alive.plan.disk import DiskNeeds
from megatron_alive.records.batch import Batch, write_ahead
from megatron_alive.records.folder import RunFolder, by_step, step_name


def check_disk(folder: RunFolder, needs: DiskNeeds) -> None:
    """Raises unless the disk has room for all the weights that the run will still write."""
    saved = [path for parent in (folder.checkpoints, folder.snapshots) for path in parent.glob("step_*/**/*.distcp")]
    saved += [path for path in folder.best.glob("*.safetensors") if path.stat().st_nlink == 1]  # Others stay anyway.
    needed = needs.total - needs.records - sum(path.stat().st_size for path in saved)
    free = shutil.disk_usage(folder.path).free
    if needed > free:
        raise UserError(
            f"The disk of {folder.path} has {free / 1e9:.1f} GB free, but checkpoints and the export need "
            f"{needed / 1e9:.1f} GB more. Free some, lower checkpoint.keep or snapshot_every, or move run.dir."
        )


class Checkpoints:
    def __init__(
        self, settings: CheckpointConfig, folder: RunFolder, policies: Policies, stop: Stop, resumed_step: int
    ) -> None:
        self._settings = settings
        self._folder = folder
        self._policies = policies
        self._stop = stop
        self._saved_at = time.monotonic()
        self._saved_step = resumed_step
        self._snapshot_step = 0
        self._writing = threading.Lock()  # A write goes on if the wait for it is cancelled, and the run then saves.

    async def after_step(self, progress: Progress, ahead: Batch | None, is_last: bool) -> None:
        """Writes a snapshot or a checkpoint if one is due."""
        settings = self._settings
        due_by_steps = settings.every and progress.step % settings.every == 0
        due_by_time = settings.minutes and time.monotonic() - self._saved_at >= 60 * settings.minutes
        await in_thread(self._snapshot_if_due, progress)
        if due_by_steps or due_by_time or (is_last and settings.enabled):
            await self.save(progress, ahead)

    async def save(self, progress: Progress, ahead: Batch | None) -> None:
        """Writes a checkpoint, unless this step has one, and then prunes the oldest."""
        if progress.step != self._saved_step:
            await in_thread(self._snapshot_if_due, progress)  # A resumed run would not come back to this step.
            await in_thread(self._save, progress, ahead)

    def export(self, step: int) -> None:
        """Writes each trained model in Hugging Face's format. The policy's marks the run as finished, so it is last."""
        for policy in reversed(self._policies.trained):
            actor = self._policies.take_turn(policy)
            own = self._folder.of_model(policy.name)
            if record := policy.inputs.lora_record:
                with (
                    explaining_a_full_disk("The adapter was not exported", own.adapter),
                    atomic_folder(own.adapter) as folder,
                ):
                    actor.ranks.export_adapter(folder, record.public_base)
            with explaining_a_full_disk("The model was not exported", own.export), atomic_folder(own.export) as folder:
                self._export(policy, folder, step)

    def export_best(self, step: int, answers: Path) -> None:
        """Replaces `best/` with the policy. Its held-out answers go with it, since a resume may take the step back."""
        target = self._folder.best
        with explaining_a_full_disk("The best model was not saved", target), atomic_folder(target) as folder:
            self._export(self._policies.main, folder, step)
            shutil.copyfile(answers, folder / self._folder.best_answers.name)

    def _export(self, policy: Policy, folder: Path, step: int) -> None:
        self._policies.take_turn(policy).ranks.export(folder, policy.inputs.assets)
        _note_stop_ids(folder, policy.inputs)
        (folder / EXPORTED_STEP).write_text(str(step))

    def _save(self, progress: Progress, ahead: Batch | None) -> None:
        with self._writing:
            if progress.step == self._saved_step:
                return
            start = time.monotonic()
            self._write(self._folder.checkpoints, progress, with_optimizer=True, ahead=ahead)
            self._saved_at = time.monotonic()
            self._saved_step = progress.step
            self._stop.save_seconds = self._saved_at - start
            for path in list(by_step(self._folder.checkpoints).values())[: -self._settings.keep]:
                remove_folder(path)

    def _snapshot_if_due(self, progress: Progress) -> None:
        every = self._settings.snapshot_every
        with self._writing:
            if every and progress.step % every == 0 and progress.step != self._snapshot_step:
                self._write(self._folder.snapshots, progress, with_optimizer=False)
                self._snapshot_step = progress.step

    def _write(self, parent: Path, progress: Progress, with_optimizer: bool, ahead: Batch | None = None) -> None:
        start = time.monotonic()
        for unfinished in parent.glob(".step_*"):
            shutil.rmtree(unfinished, ignore_errors=True)
        target = parent / step_name(progress.step)
        with explaining_a_full_disk("The checkpoint was not saved", target), atomic_folder(target) as checkpoint:
            if ahead:
                write_ahead(checkpoint, ahead)
            # The policy comes last, so that its manifest has the time of the whole save.
            for policy in reversed(self._policies.trained):
                folder, ranks = checkpoint / policy.name, policy.ranks
                folder.mkdir(exist_ok=True)
                copy_assets(policy.inputs.assets, folder, ranks.settings.dtype)
                _note_stop_ids(folder, policy.inputs)
                lora_record = policy.inputs.lora_record
                if not lora_record:  # Adapters need their base anyway, which has these.
                    carry(policy.inputs.assets, folder)
                updates = ranks.save(folder, with_optimizer)
                write_manifest(
                    folder,
                    step=progress.step,
                    documents=progress.documents,
                    updates=updates if with_optimizer else None,
                    frozen_router=ranks.settings.freeze_router,
                    checksums=ranks.checksums(folder),
                    save_seconds=time.monotonic() - start,
                    **(lora_record.for_manifest() if lora_record else {}),
                )


def _note_stop_ids(folder: Path, inputs: ModelInputs) -> None:
    """Makes a saved model stop where it was trained to. A replay has no prompts, so it keeps the model's own config."""
    if inputs.prompts:
        add_stop_ids(folder, inputs.prompts.end_ids)
