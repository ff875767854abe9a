"""The sockets between the driver and the ranks. The driver sends each rank a command, and gathers the replies."""

import math
import os
import pickle
import queue
import socket
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, Listener, answer_challenge, deliver_challenge
from typing import Any, NoReturn

from megatron_alive.actor.messages import HEARTBEAT_SECONDS, Failure, Heartbeat, StopRequest
from megatron_alive.base.errors import OutOfMemory, RankError
from megatron_alive.base.key import run_key
from megatron_alive.base.progress import Unchanged
from megatron_alive.base.stop import Stop

CONNECT_SECONDS = 1800
LATE_RANK_SECONDS = 60
POLL_SECONDS = 0.25
# After one rank fails its peers fail too. Their reports are awaited this long, to find the one that came first.
FAILURE_SECONDS = 1.0
# Once the run should stop, a rank may miss its heartbeats for only this long.
SILENCE_WHEN_STOPPING_SECONDS = 15
# Nothing is lost if the run stops during these commands. It waits for any other, so that it can save afterwards.
INTERRUPTIBLE = ("start", "rehearse", "load")
# Only in these does more recomputation, or a shorter row, take less memory.
HAVE_ACTIVATIONS = ("rehearse", "step", "slow_logprobs")
DIED = "its process died, perhaps killed for want of memory. See the trainer's log in the run's logs/."

ReplyQueue = queue.Queue[tuple[int, Any]]  # each with its rank


class _Rank:
    """One rank's socket. Threads read and write it, since a rank that hangs would block either for ever."""

    def __init__(self, number: int, connection: Connection, replies: ReplyQueue) -> None:
        self.number = number
        self.heartbeats = 0
        self.progress = 0
        self.has_died = False
        self.silence = Unchanged()
        self._socket = socket.socket(fileno=os.dup(connection.fileno()))
        self._outgoing: queue.Queue[bytes | None] = queue.Queue()
        threading.Thread(target=self._read, args=(connection, replies), daemon=True).start()
        threading.Thread(target=self._write, args=(connection,), daemon=True).start()

    def send(self, message: object) -> None:
        self._outgoing.put(pickle.dumps(message))

    def close(self) -> None:
        """Ends both threads. The connection closes with them."""
        self._outgoing.put(None)
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _write(self, connection: Connection) -> None:
        with suppress(OSError):  # The reading thread reports a dead rank.
            for content in iter(self._outgoing.get, None):
                connection.send_bytes(content)

    def _read(self, connection: Connection, replies: ReplyQueue) -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    message = connection.recv()
                    if isinstance(message, Heartbeat):
                        self.heartbeats += 1
                        self.progress = message.progress
                    else:
                        replies.put((self.number, message))
        finally:
            self.has_died = True
            replies.put((self.number, Failure(when=0.0, report=DIED)))  # A death precedes the errors that it causes.


class RankConnections:
    """Listens from the moment it is made, so that its address can be given to the ranks."""

    def __init__(self, host: str, world_size: int, timeout: float, stop: Stop) -> None:
        """Ranks that are silent or make no progress for `timeout` seconds count as failed."""
        self._world_size = world_size
        self._timeout = timeout
        self._stop = stop
        self._listener = Listener((host, 0), backlog=max(128, world_size))
        self.address: tuple[str, int] = self._listener.address
        self._ranks: list[_Rank] = []
        self._replies: ReplyQueue = queue.Queue()
        self._commanding = threading.Lock()
        self._has_requested_stop = False
        self.failure: RankError | None = None

    def close(self) -> None:
        self._listener.close()
        for rank in self._ranks:
            rank.close()

    def accept_all(self, check_start: Callable[[], None], check_alive: Callable[[], None]) -> None:
        """Waits for every rank. `check_start` is called during this wait, and `check_alive` during commands."""
        self._check_alive = check_alive
        arrivals: queue.Queue[tuple[int, Connection]] = queue.Queue()
        threading.Thread(target=self._accept, args=(arrivals,), daemon=True).start()
        waiting = Unchanged()
        while len(self._ranks) < self._world_size:
            check_start()
            # Once the first rank has imported its libraries, the others should soon follow.
            limit = max(self._timeout, LATE_RANK_SECONDS) if self._ranks else CONNECT_SECONDS
            if waiting.seconds(len(self._ranks)) > limit:
                absent = sorted(set(range(self._world_size)) - {rank.number for rank in self._ranks})
                raise RankError(
                    f"Only {len(self._ranks)} of {self._world_size} ranks reached the driver, and not {_name(absent)}."
                )
            with suppress(queue.Empty):
                self._ranks.append(_Rank(*arrivals.get(timeout=POLL_SECONDS), self._replies))
        self._ranks.sort(key=lambda rank: rank.number)

    def check(self) -> None:
        """Raises if a rank has failed, died or fallen silent."""
        if self.failure:
            raise self.failure
        if not self._commanding.acquire(blocking=False):
            return  # A command is running in another thread, which watches the ranks itself.
        try:
            for rank in self._ranks:
                if rank.has_died:
                    self._fail(f"Rank {rank.number} failed: {DIED}")
            self._check_heartbeats()
        finally:
            self._commanding.release()

    def call(self, command: str, *arguments: Any, patience: float = 0) -> list[Any]:
        """Calls a method of every rank's Worker with the same arguments. Returns the replies by rank.

        `patience` is for how many more seconds the ranks may rightly wait for others, such as servers.
        """
        return self.call_each(command, [arguments] * len(self._ranks), patience)

    def call_each(self, command: str, arguments: Sequence[tuple[Any, ...]], patience: float = 0) -> list[Any]:
        """Calls a method of every rank's Worker with that rank's own arguments. Raises the failure that came first."""
        with self._commanding:
            if self.failure:  # It may have come in another thread's command, while this one waited.
                raise self.failure
            for rank, own in zip(self._ranks, arguments, strict=True):
                rank.send((command, own))
            replies = self._gather(command, patience)
        failures = {number: reply for number, reply in replies.items() if isinstance(reply, Failure)}
        if not failures:
            return [replies[number] for number in sorted(replies)]
        number = min(failures, key=lambda number: failures[number].when)
        first = failures[number]
        if first.error:
            if len(replies) < len(self._ranks):  # The others are still waiting for that rank.
                self.failure = RankError(str(first.error))
            raise first.error
        if first.shortage and command not in HAVE_ACTIVATIONS:
            self._fail(
                f"Rank {number} ran out of memory in `{command}`: {first.shortage}\nNo recomputation helps there. A "
                "colocated rank may lack host memory to offload to. Otherwise lower rollout.memory_share or "
                "rollout.bucket_mb, or spread the model over more GPUs."
            )
        if first.shortage:
            self.failure = OutOfMemory(number, f"Rank {number} ran out of memory in `{command}`: {first.shortage}")
            raise self.failure
        *traceback, cause = first.report.strip().splitlines()
        details = f"\n\n{first.report}" if traceback else ""
        self._fail(f"Rank {number} failed in `{command}`: {cause}{details}")

    def _gather(self, command: str, patience: float) -> dict[int, Any]:
        """Returns every rank's reply, or those that arrive soon after the first failure."""
        replies: dict[int, Any] = {}
        deadline = math.inf
        stall = Unchanged()
        while len(replies) < len(self._ranks) and time.monotonic() < deadline:
            try:
                number, replies[number] = self._replies.get(timeout=POLL_SECONDS)
            except queue.Empty:
                if deadline == math.inf:
                    self._watch(command, replies.keys(), stall, patience)
                continue
            if isinstance(replies[number], Failure):
                deadline = min(deadline, time.monotonic() + FAILURE_SECONDS)
        return replies

    def _watch(self, command: str, finished: Collection[int], stall: Unchanged, patience: float) -> None:
        """Raises if the wait for a command should end without its replies."""
        if command in INTERRUPTIBLE:
            self._stop.check()
        if self._stop.is_due() and not self._has_requested_stop:
            self._has_requested_stop = True
            for rank in self._ranks:
                rank.send(StopRequest())
        self._check_heartbeats()
        if not any(rank.has_died for rank in self._ranks):  # A rank's death says more than its torchrun's.
            self._check_alive()
        # A rank that is silent soon holds up the others, and is named above before they are.
        stalled_for = stall.seconds([rank.progress for rank in self._ranks]) - 2 * HEARTBEAT_SECONDS
        if stalled_for > self._timeout + patience:
            waiting = [rank.number for rank in self._ranks if rank.number not in finished]
            self._fail(
                f"{_name(waiting).capitalize()} made no progress in `{command}` for {self._timeout:g} s "
                "(actor.timeout_seconds). Look for a failing GPU, network or disk, or raise that."
            )

    def _check_heartbeats(self) -> None:
        limit, reason = self._timeout, "actor.timeout_seconds"
        if self._stop.is_due() and limit > SILENCE_WHEN_STOPPING_SECONDS:
            limit, reason = SILENCE_WHEN_STOPPING_SECONDS, "the run is stopping"
        silent = [rank.number for rank in self._ranks if rank.silence.seconds(rank.heartbeats) > limit]
        if silent:
            self._fail(
                f"{_name(silent).capitalize()} gave no sign of life for {limit:g} s ({reason}). "
                "Look for a stopped process or a frozen node."
            )

    def _fail(self, message: str) -> NoReturn:
        self.failure = RankError(message)
        raise self.failure

    def _accept(self, arrivals: queue.Queue[tuple[int, Connection]]) -> None:
        with suppress(OSError):  # The listener was closed.
            while True:
                # Each in a thread of its own, so that a silent peer holds up no rank.
                threading.Thread(target=_admit, args=(self._listener.accept(), arrivals), daemon=True).start()


def _admit(connection: Connection, arrivals: queue.Queue[tuple[int, Connection]]) -> None:
    """Has a peer prove the run's key, and only then unpickles the rank that it names."""
    try:
        deliver_challenge(connection, run_key().encode())
        answer_challenge(connection, run_key().encode())
        arrivals.put((connection.recv(), connection))
    except (AuthenticationError, EOFError, OSError):
        connection.close()


def _name(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"
