"""Copies a run's metrics to TensorBoard, and to Weights & Biases when asked."""

import os
import struct
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from megatron_alive.base.terminal import warn
from megatron_alive.config.schema import RunConfig
from megatron_alive.records.folder import RunFolder

TENSORBOARD = "TensorBoard"
WANDB = "Weights & Biases"
LAST_UPLOAD_SECONDS = 60  # Without a limit, a run that has ended waits for as long as W&B is out of reach.
# In TensorBoard's files an event follows its length and a checksum of that, and is followed by its own checksum.
EVENT_HEADER, EVENT_FOOTER_BYTES = struct.Struct("<Q4x"), 4

Values = dict[str, Any]
Scalars = dict[tuple[int, str], float]  # by step and name


class Dashboards:
    """A dashboard only shows a copy of metrics.jsonl, so one that fails is left out, and the run goes on."""

    def __init__(self, run: RunConfig, settings: Values, folder: RunFolder, earlier: Sequence[Values]) -> None:
        """Makes TensorBoard show the `earlier` lines, and no step that was taken back. What it has is kept."""
        self._board: Any = None
        self._wandb: Any = None
        self._failed: set[str] = set()
        if run.tensorboard:
            with self._outliving(TENSORBOARD, "did not start"):
                from tensorboard.summary import Writer

                lacking = _scalars(*earlier)
                for file in sorted(folder.tensorboard.glob("events.out.tfevents.*")):
                    _keep_only(file, lacking)
                self._board = Writer(str(folder.tensorboard))
                self._add_to_board(lacking)
        if run.wandb:
            with self._outliving(WANDB, "did not start; try `wandb login`"):
                self._wandb = _start_wandb(run.wandb, settings, folder, is_resumed=bool(earlier))

    def log(self, line: Values) -> None:
        if self._board and TENSORBOARD not in self._failed:
            with self._outliving(TENSORBOARD, "failed, and gets no more metrics"):
                self._add_to_board(_scalars(line))
        if self._wandb and WANDB not in self._failed:
            with self._outliving(WANDB, "failed, and gets no more metrics"):
                self._wandb.log(_numbers(line))

    def close(self) -> None:
        if self._board:
            with self._outliving(TENSORBOARD, "may lack the last metrics"):
                self._board.close()
        if self._wandb:
            with self._outliving(WANDB, "may lack the last metrics"):
                self._wandb.finish()

    def _add_to_board(self, scalars: Scalars) -> None:
        for step, name in sorted(scalars):
            self._board.add_scalar(name, scalars[step, name], step)
        self._board.flush()

    @contextmanager
    def _outliving(self, name: str, consequence: str) -> Iterator[None]:
        """Turns a dashboard's first error into a warning. That names only its type, since W&B's can repeat the key."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if name not in self._failed:
                self._failed.add(name)
                warn(f"{name} {consequence} ({type(error).__name__}). The run goes on.")


def _numbers(line: Values) -> Values:
    return {key: value for key, value in line.items() if isinstance(value, int | float)}


def _scalars(*lines: Values) -> Scalars:
    return {
        (line["step"], name): float(value) for line in lines for name, value in _numbers(line).items() if name != "step"
    }


def _keep_only(file: Path, wanted: Scalars) -> None:
    """Cuts TensorBoard's file off before its first scalar that is not wanted, and takes those kept out of `wanted`.

    TensorBoard has a mark for a restart, but not all of its readers then forget the later steps.
    """
    kept_bytes = 0
    for step, name, value, end in _read_scalars(file.read_bytes()):
        if (step, name) not in wanted or np.float32(wanted[step, name]) != value:
            break
        del wanted[step, name]
        kept_bytes = end
    if not kept_bytes:
        file.unlink()
    elif kept_bytes < file.stat().st_size:
        os.truncate(file, kept_bytes)


def _read_scalars(content: bytes) -> Iterator[tuple[int, str, float, int]]:
    """Yields each one's step, name and value, and where it ends, as far as the file is whole.

    TensorBoard's own reader tells no positions, and computes its checksums in Python, as slowly as it writes.
    """
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from tensorboard.compat.proto.event_pb2 import Event

    end = 0
    with suppress(struct.error, DecodeError, ValueError):
        while True:
            start, (length,) = end + EVENT_HEADER.size, EVENT_HEADER.unpack_from(content, end)
            end = start + length + EVENT_FOOTER_BYTES
            if end > len(content):
                return
            event = Event.FromString(content[start : start + length])
            if not event.file_version:
                (scalar,) = event.summary.value
                (value,) = scalar.tensor.float_val
                yield event.step, scalar.tag, value, end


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
