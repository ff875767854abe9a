"""Copies a run's metrics to TensorBoard, and to Weights & Biases when asked."""

import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from megatron_alive.base.terminal import warn
from megatron_alive.config.schema import RunConfig
from megatron_alive.records.folder import RunFolder

TENSORBOARD = "TensorBoard"
WANDB = "Weights & Biases"
LAST_UPLOAD_SECONDS = 60  # Without a limit, a run that has ended waits for as long as W&B is out of reach.

Values = dict[str, Any]


class Dashboards:
    """A dashboard only shows a copy of metrics.jsonl, so one that fails is left out, and the run goes on."""

    def __init__(self, run: RunConfig, settings: Values, folder: RunFolder, earlier: Sequence[Values]) -> None:
        """Writes TensorBoard's file anew from the `earlier` lines, so that it shows no step that was taken back."""
        self._board: Any = None
        self._wandb: Any = None
        self._failed: set[str] = set()
        if run.tensorboard:
            with self._outliving(TENSORBOARD, "did not start"):
                self._board = _start_tensorboard(folder)
            self.log(*earlier)
        if run.wandb:
            with self._outliving(WANDB, "did not start; try `wandb login`"):
                self._wandb = _start_wandb(run.wandb, settings, folder, is_resumed=bool(earlier))

    def log(self, *lines: Values) -> None:
        numbers = [{key: value for key, value in line.items() if isinstance(value, int | float)} for line in lines]
        if self._board and TENSORBOARD not in self._failed:
            with self._outliving(TENSORBOARD, "failed, and gets no more metrics"):
                for values in numbers:
                    for key in values.keys() - {"step"}:
                        self._board.add_scalar(key, float(values[key]), values["step"])
                self._board.flush()
        if self._wandb and WANDB not in self._failed:
            with self._outliving(WANDB, "failed, and gets no more metrics"):
                for values in numbers:
                    self._wandb.log(values)

    def close(self) -> None:
        if self._board:
            with self._outliving(TENSORBOARD, "may lack the last metrics"):
                self._board.close()
        if self._wandb:
            with self._outliving(WANDB, "may lack the last metrics"):
                self._wandb.finish()

    @contextmanager
    def _outliving(self, name: str, consequence: str) -> Iterator[None]:
        """Turns a dashboard's first error into a warning. That names only its type, since W&B's can repeat the key."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if name not in self._failed:
                self._failed.add(name)
                warn(f"{name} {consequence} ({type(error).__name__}). The run goes on.")


def _start_tensorboard(folder: RunFolder) -> Any:
    from tensorboard.summary import Writer

    for path in folder.tensorboard.glob("events.out.tfevents.*"):
        path.unlink()
    return Writer(str(folder.tensorboard))


def _start_wandb(name: str, settings: Values, folder: RunFolder, is_resumed: bool) -> Any:
    """Starts or resumes a W&B run. It gets the metrics and settings, but no console, code or machine details."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    identity = folder.logs / "wandb-id"
    if not (is_resumed and identity.exists()):
        identity.write_text(uuid.uuid4().hex)
    entity, _, project = name.rpartition("/")
    options = wandb.Settings(
        console="off",
        disable_git=True,
        save_code=False,
        x_disable_meta=True,
        x_disable_stats=True,
        finish_timeout=LAST_UPLOAD_SECONDS,
    )
    started = wandb.init(
        entity=entity or None,
        project=project,
        name=folder.path.name,
        id=identity.read_text(),
        resume="allow",
        dir=folder.logs,
        config=settings,
        settings=options,
    )
    started.define_metric("*", step_metric="step")  # Its own counter cannot go back, as a resumed run does.
    return started
