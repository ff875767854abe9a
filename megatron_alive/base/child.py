"""Calls a function in a child process, where it can be given limits, and be killed if it hangs.

A process pool would either fork a process that has threads, or run the user's script again in the child.
"""

import atexit
import ctypes
import importlib
import json
import os
import resource
import select
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

PR_SET_PDEATHSIG = 1


class NoReply(Exception):
    """The child died, or was killed for taking too long. The next call starts another."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status  # as Popen gives it


class Child:
    """Calls the functions of one module, with arguments and results that JSON can hold. Any thread may use it.

    The child imports the module when it is first called, and serves all later calls.
    """

    def __init__(self, module: str, stderr: int | None = None) -> None:
        self._module = module
        self._stderr = stderr
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # A fork needs a child of its own.
        atexit.register(self.stop)

    def _reset(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        # Linux kills the child when the thread that started it ends, so one lasting thread makes all the calls.
        self._caller = ThreadPoolExecutor(1, thread_name_prefix="alive-child")

    @property
    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def call(self, function: str, *arguments: object, seconds: float | None = None) -> Any:
        """Returns the function's result, or raises NoReply. The arguments must fit a pipe, so that none waits."""
        request = json.dumps([function, *arguments]).encode() + b"\n"
        try:
            return self._caller.submit(self._exchange, request, seconds).result()
        except KeyboardInterrupt:
            if process := self.process:  # Python's exit would wait for the call.
                process.kill()
            raise

    def _exchange(self, request: bytes, seconds: float | None) -> Any:
        if not self.is_running:
            self.stop()
            command = [sys.executable, "-P", "-m", __name__, self._module]
            # In a session of its own it gets no Ctrl-C.
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._stderr, start_new_session=True
            )
        process = self.process
        assert process and process.stdin and process.stdout
        with suppress(BrokenPipeError):
            os.write(process.stdin.fileno(), request)
        waiting = select.poll()  # `select` takes no descriptor above 1,024
        waiting.register(process.stdout, select.POLLIN)
        reply = process.stdout.readline() if waiting.poll(None if seconds is None else 1000 * seconds) else b""
        if not reply.endswith(b"\n"):
            self.stop()
            raise NoReply(process.returncode)
        return json.loads(reply)

    def stop(self) -> None:
        if process := self.process:
            with process:  # This closes its pipes, and waits for it.
                process.kill()
        self.process = None


def set_limit(kind: int, value: int) -> None:
    """Sets one of this process's limits, as far as its hard limit allows."""
    _, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (value if hard == resource.RLIM_INFINITY else min(value, hard), hard))


def die_with_parent() -> None:
    """Has Linux kill this process when the thread that started it ends, however that ends."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _serve(module_name: str) -> None:
    die_with_parent()
    set_limit(resource.RLIMIT_CORE, 0)
    module = importlib.import_module(module_name)
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        print(json.dumps(getattr(module, function)(*arguments)), flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
