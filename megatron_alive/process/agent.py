"""Runs one server or one node's torchrun for the driver, on this machine or in a Slurm job alike.

The driver writes a process spec into `<name>.order`, in a folder that both see, and the agent writes back
`<name>.status`. The agent outlives what it starts and ends all of it, however the driver ends. It takes any number of
orders, so a job can start a run's processes several times.
"""

import contextlib
import ctypes
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any, TextIO
from uuid import uuid4

import psutil

from megatron_alive.base.atomic import write_atomically
from megatron_alive.base.errors import RunError
from megatron_alive.base.open_files import raise_file_limit
from megatron_alive.base.progress import Unchanged

# An argument that is exactly one of these is replaced on the agent's machine.
HOST = "{host}"
PORT = "{port}"

SPEC_SUFFIX = ".order"
STATUS_SUFFIX = ".status"
POLL_SECONDS = 0.1
GRACE_SECONDS = 3
# A process that is killed keeps its GPU until Linux has freed all its pinned memory.
DYING_SECONDS = 60
PR_SET_CHILD_SUBREAPER = 36
# The exit status of a program that could not be started, as in a shell.
NOT_STARTED = 127
# So many of a log's last lines and bytes are searched for the cause of a failure.
LOG_TAIL_LINES = 400
LOG_TAIL_BYTES = 2**20
# An agent must take up a new spec, or leave, within this time. A network file system can hide a file for a minute.
AGENT_SECONDS = 120
# Kills its process group, which holds all that the agent started, when the agent's end of its input closes.
LAST_RESORT = ["sh", "-c", "read nothing; kill -KILL 0"]


@dataclass(frozen=True)
class ProcessSpec:
    """What an agent is to run."""

    command: list[str]  # empty to run nothing
    environment: dict[str, str] = field(default_factory=dict)  # added to the agent's own
    log: str = ""
    attempt: str = ""  # a new name makes the agent start the process again


def _read_if_present(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except OSError:
        return {}


@contextlib.contextmanager
def local_agent(path: Path, host: str, environment: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    """Starts an agent on this machine. Its input is a pipe that closes when this process ends, even by kill -9."""
    command = [sys.executable, "-m", __name__, str(path), host]
    environment = environment | {"PYTHONSAFEPATH": "1"}  # or a user's random.py would replace Python's
    with subprocess.Popen(
        command, env=os.environ | environment, stdin=subprocess.PIPE, start_new_session=True
    ) as agent:
        try:
            yield agent
        finally:
            agent.send_signal(signal.SIGCONT)  # A stopped agent would never notice its input close.
            try:
                agent.communicate(timeout=AGENT_SECONDS)
            except subprocess.TimeoutExpired:
                agent.kill()


class Agent:
    """The driver's handle on an agent."""

    def __init__(self, folder: Path, name: str, spec: ProcessSpec, log: Path) -> None:
        """Asks the agent that watches `folder / name` to start the process."""
        self._path = folder / name
        self._spec = replace(spec, log=str(log))
        self.log = log
        self.process: subprocess.Popen[bytes] | None = None  # the agent itself, if it runs on this machine
        self._orders = 0
        self.restart()

    def restart(self) -> None:
        """Asks the agent to end the process, if one runs, and to start a new one. It does not wait."""
        self._order(self._spec.command)

    def halt(self) -> None:
        """Asks the agent to end the process. It does not wait."""
        self._order([])

    @property
    def has_answered(self) -> bool:
        return bool(self._status())

    def _order(self, command: list[str]) -> None:
        self._spec = replace(self._spec, attempt=uuid4().hex)
        self._orders += 1
        self.is_halted = not command
        self._log_start = self.log.stat().st_size if self.log.is_file() else 0
        self._unanswered = Unchanged()
        order = asdict(replace(self._spec, command=command))
        write_atomically(self._path.with_suffix(SPEC_SUFFIX), json.dumps(order).encode())

    @property
    def url(self) -> str | None:
        """Returns the address that the process was given, or None until the agent has started it."""
        return self._status().get("url")

    def check(self, error: type[RunError] = RunError) -> None:
        """Raises `error` if the process has ended, or its agent on this machine."""
        status, name = self._status(), self._path.name
        if "exit" in status:
            # A process that was killed has written nothing about it.
            logged_error = _first_error(self.log, self._log_start) if status["exit"] >= 0 else None
            cause = f": {logged_error}" if logged_error else "."
            raise error(f"The {name} {_how_it_ended(status['exit'])}{cause}\nIts log is {self.log}")
        if self.process and self.process.poll() is not None:
            raise error(
                f"The agent that ran the {name} {_how_it_ended(self.process.returncode)}, and the {name} with it."
            )
        is_restart = self._orders > 1  # Before the first attempt, the agent's node may still be starting.
        if is_restart and not status and self._unanswered.seconds(self._spec.attempt) > AGENT_SECONDS:
            raise error(f"The agent that runs the {name} has not answered for {AGENT_SECONDS} s. Its node may be down.")

    def _status(self) -> dict[str, Any]:
        """Returns the status of the latest attempt, which is empty until the agent has taken that up."""
        status = _read_if_present(self._path.with_suffix(STATUS_SUFFIX))
        return status if status.get("attempt") == self._spec.attempt else {}


def halt_all(agents: Sequence[Agent], error: type[RunError]) -> None:
    """Has the agents end their processes, and waits until those are gone. Raises `error` if an agent is."""
    for agent in agents:
        agent.halt()
    for agent in agents:
        while not agent.has_answered:
            agent.check(error)
            time.sleep(POLL_SECONDS)


def _how_it_ended(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"


def _first_error(log: Path, start: int) -> str | None:
    """Returns the first line near the log's end that reports an error. Earlier attempts' lines end at `start`."""
    if not log.is_file():
        return None
    with log.open("rb") as file:
        file.seek(max(start, log.stat().st_size - LOG_TAIL_BYTES))
        tail = file.read().decode(errors="replace")
    for line in tail.splitlines()[-LOG_TAIL_LINES:]:
        if re.search("[Ee]rror: |Exception: ", line) and "WARNING" not in line:
            return line.strip()
    return None


def run_agent(path: Path, host: str) -> None:
    """Runs what the driver asks for, until the agent's input closes. Removing the spec ends the process."""
    # Orphans of what we start become our children, so that none escapes.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    raise_file_limit()  # A server has a socket for each request, and NCCL several for each peer.
    # Slurm signals every process, but the ranks must live to save. Children inherit this.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    # For the case that this agent is killed, and so cannot end its descendants.
    last_resort = subprocess.Popen(
        LAST_RESORT, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        with contextlib.ExitStack() as ports:
            _supervise(path.with_suffix(SPEC_SUFFIX), path.with_suffix(STATUS_SUFFIX), host, last_resort.pid, ports)
    finally:
        _end_descendants(spared=last_resort.pid)
        last_resort.kill()
        last_resort.wait()


def _supervise(spec_file: Path, status_file: Path, host: str, spared: int, ports: contextlib.ExitStack) -> None:
    """Starts the process for each new attempt, and reports its address and its exit status."""
    status: dict[str, Any] = {}  # empty while there is no spec
    child = None
    pauses = chain([0], repeat(POLL_SECONDS))  # On one machine, the first spec is there before the agent.
    while not _input_closes_within(next(pauses)):
        reported = status
        spec = _read_if_present(spec_file)
        if status and not spec_file.exists():
            _end_descendants(spared)
            status = {}
            continue
        if spec and spec["attempt"] != status.get("attempt"):
            _end_descendants(spared)
            status = {"attempt": spec["attempt"]}
            if spec["command"]:
                port = ports.enter_context(reserved_port(host))
                status["url"] = f"http://{host}:{port}"
                child = _start(ProcessSpec(**spec), {HOST: host, PORT: str(port)})
        if "url" in status and "exit" not in status:
            code = child.poll() if child else NOT_STARTED
            if code is not None:
                _end_descendants(spared)
                status = status | {"exit": code}
        if status != reported:
            with contextlib.suppress(FileNotFoundError):  # The driver has left, and removed the folder.
                write_atomically(status_file, json.dumps(status).encode())


def _input_closes_within(seconds: float) -> bool:
    """Waits for the input to close. Nothing is ever written to it, so it becomes readable only then."""
    readable, _, _ = select.select([sys.stdin], [], [], seconds)
    return bool(readable)


def _start(spec: ProcessSpec, placeholders: dict[str, str]) -> subprocess.Popen[bytes] | None:
    """Starts the process. If that fails, it writes the reason to the log and returns None."""
    command = [placeholders.get(argument, argument) for argument in spec.command]
    environment = os.environ | spec.environment
    with _open_log(spec.log) as log:
        try:
            return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        except OSError as error:
            print(f"{type(error).__name__}: {error}", file=log)
            return None


def _open_log(log: str) -> contextlib.AbstractContextManager[TextIO]:
    if log == "/dev/stdout":
        return contextlib.nullcontext(sys.stdout)
    return Path(log).open("a")


@contextlib.contextmanager
def reserved_port(host: str) -> Iterator[int]:
    """Yields a free port that a server can bind, and that the system hands to no one else meanwhile.

    vLLM binds only after its imports, while the ranks that start beside it open dozens of ports.
    """
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((host, 0))
        yield reservation.getsockname()[1]


def _end_descendants(spared: int) -> None:
    # The second SIGKILL catches processes that were forked during the first.
    rounds = (signal.SIGTERM, GRACE_SECONDS), (signal.SIGKILL, GRACE_SECONDS), (signal.SIGKILL, DYING_SECONDS)
    for number, seconds in rounds:
        descendants = [child for child in psutil.Process().children(recursive=True) if child.pid != spared]
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        psutil.wait_procs(descendants, timeout=seconds)


if __name__ == "__main__":
    run_agent(path=Path(sys.argv[1]), host=sys.argv[2])
