"""Judges formulas with math-verify, in a process that is killed if one takes too long.

Its own time limit is a signal, which works only in the main thread and cannot interrupt 9^9^9^9.
"""

import atexit
import json
import logging
import resource
import select
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from megatron_alive.base.child import die_with_parent
from megatron_alive.base.errors import RunError

SECONDS = 5  # for one verdict
START_SECONDS = 120  # to import sympy, perhaps from a busy shared disk
MEMORY_BYTES = 2**31
# The most characters of an answer and its reference together. They then fit a pipe, so writing them never waits.
LONGEST_PAIR = 5000


class _Judge:
    """Tells whether two formulas are equal. Any thread may call it, and a verdict that takes too long is False."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        # Linux kills the process when the thread that started it ends, so one lasting thread does all the asking.
        self._asker = ThreadPoolExecutor(1, thread_name_prefix="formulas")
        atexit.register(self._stop)

    def __call__(self, answer: str, reference: str) -> bool:
        if answer.split() == reference.split():
            return True
        if len(answer) + len(reference) > LONGEST_PAIR:
            return False
        return self._asker.submit(self._ask, answer, reference).result()

    def _ask(self, answer: str, reference: str) -> bool:
        if self._process and self._process.poll() is not None:  # It died while idle, which is no fault of this answer.
            self._stop()
        process = self._process or self._start()
        with suppress(BrokenPipeError):
            print(json.dumps([answer, reference]), file=process.stdin, flush=True)
        verdict = self._reply(SECONDS)
        if not verdict:
            self._stop()
        return verdict == "True"

    def _start(self) -> subprocess.Popen[str]:
        command = [sys.executable, "-P", "-m", __name__]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
        )
        if self._reply(START_SECONDS) != "ready":
            self._stop()
            raise RunError(f"math-verify failed to start, or took over {START_SECONDS} seconds. Any error is above.")
        return self._process

    def _reply(self, seconds: float) -> str:
        """Returns the process's next line, or an empty string if it has died or writes none in time."""
        assert self._process and self._process.stdout
        waiting = select.poll()  # `select` takes no descriptor above 1,024
        waiting.register(self._process.stdout, select.POLLIN)
        if not waiting.poll(1000 * seconds):
            return ""
        return self._process.stdout.readline().strip()

    def _stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
        self._process = None


same_formula = _Judge()


def _serve() -> None:
    """Runs in the judge's process: it reads a pair of formulas from each line, and prints a verdict."""
    die_with_parent()
    from megatron_alive.text.equivalence import equivalent

    logging.disable(logging.CRITICAL)
    equivalent("\\frac12", "0.5")  # The parser builds its tables now, outside the time limit of a verdict.
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    print("ready", flush=True)
    for line in sys.stdin:
        print(equivalent(*json.loads(line)), flush=True)


if __name__ == "__main__":
    _serve()
