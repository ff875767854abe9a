"""Turns a failure into a message and an exit status."""

import signal
import sys
from collections.abc import Callable

from megatron_alive.base.disk import FULL, READ_ONLY, describe_disk_error
from megatron_alive.base.errors import Interrupted, RunError, UserError
from megatron_alive.base.terminal import drop_unwritable_output, forgiving_output, printable


def exit_status(work: Callable[[], int | None], only_prints: bool = False) -> int:
    """Runs a command and returns its exit status. Expected failures are printed without a traceback.

    A command that `only_prints` is done when its reader leaves, as in `alive corpus FILE | head`. Any other goes on.
    """
    if not only_prints:
        with forgiving_output():
            return _status_of(work)
    try:
        return _status_of(work)
    except BrokenPipeError:
        drop_unwritable_output()
        return 0


def _status_of(work: Callable[[], int | None]) -> int:
    try:
        return work() or 0
    except UserError as error:
        _report(*error.problems)
        return 2
    except RunError as error:
        _report(str(error))
        return 1
    except Interrupted as interruption:
        print(f"Stopped: {interruption}. The same command resumes.", file=sys.stderr)
        return interruption.status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT.value
    except OSError as error:
        if error.errno not in (*FULL, *READ_ONLY):
            raise
        _report(describe_disk_error(error))  # That is no bug, so it needs no traceback.
        return 1


def _report(*problems: str) -> None:
    """Messages quote files and their names, which can hold a terminal's control codes."""
    print(printable("\n".join(f"error: {problem}" for problem in problems)), file=sys.stderr)
