"""Judges formulas with math-verify, in a process that is killed if one takes too long.

Its own time limit is a signal, which works only in the main thread and cannot interrupt 9^9^9^9.
"""

import threading
from contextlib import suppress

from megatron_alive.base.child import Child, NoReply
from megatron_alive.base.errors import RunError

SECONDS = 5  # for one verdict
START_SECONDS = 120  # to import sympy, perhaps from a busy shared disk
# The most characters of an answer and its reference together. They then fit a pipe, so writing them never waits.
LONGEST_PAIR = 5000

JUDGE = Child("megatron_alive.text.equivalence")
_ONE_AT_A_TIME = threading.Lock()


def same_formula(answer: str, reference: str) -> bool:
    """Tells whether two formulas are equal. Any thread may call it, and a verdict that takes too long is False."""
    if answer.split() == reference.split():
        return True
    if len(answer) + len(reference) > LONGEST_PAIR:
        return False
    with _ONE_AT_A_TIME, suppress(NoReply):
        if not JUDGE.is_running:
            _start()
        return bool(JUDGE.call("equivalent", answer, reference, seconds=SECONDS))
    return False


def _start() -> None:
    try:
        JUDGE.call("prepare", seconds=START_SECONDS)
    except NoReply:
        problem = f"math-verify failed to start, or took over {START_SECONDS} seconds. Any error is above."
        raise RunError(problem) from None
