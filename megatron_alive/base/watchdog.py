"""Keeps a user's function from hanging a run, without moving it off the main thread, where it may need to be.

A thread looks at the main thread's stack. If a user's function is on it, and is overdue or the run is to stop, a signal
raises an exception inside that function. A timer of CPU time sends that signal too, since a regular expression that
backtracks lets no other thread run.
"""

import asyncio
import atexit
import inspect
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from megatron_alive.base.stop import current_stop
from megatron_alive.base.tasks import POLL_SECONDS, DaemonThreads

SIGNAL = signal.SIGVTALRM  # SIGALRM is left to the function, whose own time limits often use it.


class CutShort(BaseException):
    """Ends a user's function. As with KeyboardInterrupt, their `except Exception` lets it pass."""


@dataclass(frozen=True)
class Outcome:
    result: Any = None
    error: BaseException | None = None


class Watchdog:
    def __init__(self) -> None:
        self.seconds = 600.0  # A call is overdue if no call has begun or ended for so long.
        self._progress_at = 0.0
        self._calls = 0
        self._ignored_cuts = 0
        self._has_started = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._has_hung = False  # in that loop

    async def call(self, function: Callable[..., Any], arguments: tuple[object, ...]) -> Outcome:
        """Calls a function, which may be async. If that is overdue, or the run is to stop, the error is CutShort."""
        self._start()
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._loop, self._has_hung = loop, False
            loop.set_default_executor(DaemonThreads())  # A function may hang in `asyncio.to_thread`, too.
        # In a task of its own, a CancelledError that the function leaks cannot pass for ours.
        task = asyncio.ensure_future(self._run(function, arguments))
        try:
            while not task.done():
                await asyncio.wait([task], timeout=self.seconds / 4)
                if not task.done() and self._is_overdue():
                    return Outcome(error=CutShort())
            return task.result()
        finally:
            task.cancel()

    async def _run(self, function: Callable[..., Any], arguments: tuple[object, ...]) -> Outcome:
        # A step's calls are all queued already, and each would hang in turn.
        if current_stop().is_due() or self._has_hung:
            return Outcome(error=CutShort())
        self._note_progress()
        self._count_calls(+1)
        try:
            return Outcome(await _users_code(function, arguments))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self._has_hung |= isinstance(error, CutShort)
            return Outcome(error=error)
        finally:
            self._note_progress()
            self._count_calls(-1)

    def _count_calls(self, change: int) -> None:
        self._calls += change
        if self._has_started and self._calls == max(0, change):  # The first has begun, or the last has ended.
            signal.setitimer(signal.ITIMER_VIRTUAL, self._calls * POLL_SECONDS, POLL_SECONDS)

    def _note_progress(self) -> None:
        self._progress_at, self._ignored_cuts = time.monotonic(), 0

    def _is_overdue(self) -> bool:
        return time.monotonic() - self._progress_at > self.seconds

    def _start(self) -> None:
        if not self._has_started and threading.current_thread() is threading.main_thread():
            self._has_started = True
            signal.signal(SIGNAL, self._cut)
            atexit.register(signal.setitimer, signal.ITIMER_VIRTUAL, 0)  # Without its handler, the signal kills.
            threading.Thread(target=self._watch, args=(threading.get_ident(),), daemon=True).start()

    def _watch(self, main_thread: int) -> None:
        while True:
            time.sleep(POLL_SECONDS)
            if self._is_due_in(sys._current_frames().get(main_thread)):
                signal.pthread_kill(main_thread, SIGNAL)

    def _is_due_in(self, frame: FrameType | None) -> bool:
        return bool(_users_frames(frame)) and (self._is_overdue() or current_stop().is_due())

    def _cut(self, _number: int, frame: FrameType | None) -> None:
        if not self._is_due_in(frame):
            return
        if self._ignored_cuts:  # A bare `except` in a loop catches them all, so its own first line must raise too.
            sys.settrace(lambda *_: None)
            for own in _users_frames(frame):
                own.f_trace = _raise_at_next_line
        self._ignored_cuts += 1
        raise CutShort


async def _users_code(function: Callable[..., Any], arguments: tuple[object, ...]) -> Any:
    result = function(*arguments)
    return await result if inspect.isawaitable(result) else result


def _users_frames(innermost: FrameType | None) -> list[FrameType]:
    """Returns the frames of a user's function that is running, from its call inwards, or none."""
    frames = [frame for frame, _line in traceback.walk_stack(innermost)] if innermost else []
    codes = [frame.f_code for frame in frames]
    return frames[: codes.index(_users_code.__code__) + 1] if _users_code.__code__ in codes else []


def _raise_at_next_line(_frame: FrameType, event: str, _argument: object) -> Any:
    if event == "line":
        raise CutShort
    return _raise_at_next_line


WATCHDOG = Watchdog()
