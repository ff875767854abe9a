"""When to stop early: on a signal, or ahead of a job's time limit."""

import os
import signal
import time
from contextlib import suppress
from types import FrameType
from typing import Self

from megatron_alive.base.errors import Interrupted

# The exit status that sysexits.h gives to "try again later".
OUT_OF_TIME = 75
# Until a save has been timed, the disk is assumed to take this many bytes a second.
ASSUMED_DISK_RATE = 500e6
# A step or a save may take this many times as long as expected.
TIME_MARGIN = 1.5
STDERR = 2


class Stop:
    """Notes signals and watches the job's time limit, so that the run can stop at a safe point.

    A signal takes effect at the next `check`, so an update or a save that is under way finishes. A second Ctrl-C does
    not wait.
    """

    def __init__(self, ends_at: float | None = None, checkpoint_bytes: int = 0) -> None:
        self._ends_at = ends_at
        self._signal = 0  # the last one received, or 0
        self.is_impatient = False  # after a second Ctrl-C, which does not wait for a save
        self._is_late = False  # It stays so, even if a save then turns out faster than expected.
        # The run replaces these two estimates as it measures them.
        self.save_seconds = checkpoint_bytes / ASSUMED_DISK_RATE
        self.step_seconds = 0.0

    def __enter__(self) -> Self:
        numbers = [signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, a hang-up means nothing.
            numbers.append(signal.SIGHUP)
        self._old_handlers = {number: signal.signal(number, self._note) for number in numbers}
        _entered.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _entered.remove(self)
        for number, handler in self._old_handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        if number == self._signal == signal.SIGINT:
            self.is_impatient = True
            raise KeyboardInterrupt
        if not self._signal:
            hurry = " A second Ctrl-C does not wait." if number == signal.SIGINT else ""
            with suppress(OSError):  # Python's own streams cannot be entered twice, and this may interrupt one.
                os.write(
                    STDERR, f"\nGot {signal.Signals(number).name}: stopping as soon as that is safe.{hurry}\n".encode()
                )
        self._signal = number

    def check(self, seconds_needed: float = 0) -> None:
        """Raises Interrupted after a signal, or if `seconds_needed` of work and a save would overrun the time limit."""
        if self._signal:
            raise Interrupted(f"got {signal.Signals(self._signal).name}", 128 + self._signal)
        if self._ends_at and time.time() + TIME_MARGIN * (seconds_needed + self.save_seconds) > self._ends_at:
            self._is_late = True
        if self._is_late:
            raise Interrupted("the job's time limit is near", OUT_OF_TIME)

    def is_due(self) -> bool:
        """Whether `check` would raise."""
        try:
            self.check()
        except Interrupted:
            return True
        return False

    def check_before_step(self) -> None:
        self.check(self.step_seconds)


_entered = [Stop()]  # The first is never due.


def current_stop() -> Stop:
    """Returns the one that has the process's signals."""
    return _entered[-1]
