"""A model's pool of vLLM servers. It alone knows which of them are healthy, and it restarts the others."""

import os
import secrets
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path

from megatron_alive.base.errors import ServerError
from megatron_alive.base.stop import Stop
from megatron_alive.base.tasks import POLL_SECONDS
from megatron_alive.base.terminal import warn
from megatron_alive.config.schema import RolloutConfig
from megatron_alive.process.agent import Agent, halt_all
from megatron_alive.process.placement import Sharing
from megatron_alive.rollout.api import Call, CallFailed, Calls, ServerApi, start_call
from megatron_alive.rollout.client import Client
from megatron_alive.rollout.request import Destination
from megatron_alive.rollout.roster import Roster

START_SECONDS = 1800
HEALTH_SECONDS = 30
# A CPU reuses the memory of buckets this small. Each larger one needs new pages, which take longer than its copying.
CPU_BUCKET_MB = 32


class ServerHolds:
    """Keeps other runs off servers, until `close` or this process ends. Two would sample from each other's weights."""

    def __init__(self) -> None:
        self.run_name = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(4)}"
        self._holds: list[Future[None]] = []

    def close(self) -> None:
        for holding in self._holds:
            holding.cancel()

    def hold(self, url: str, name: str = "") -> None:
        """Does nothing if this run, or whoever gave this `name`, holds the server already. Raises if another does."""
        is_settled = threading.Event()
        holding = start_call(url, None, partial(ServerApi.hold, name=name or self.run_name, on_held=is_settled.set))
        holding.add_done_callback(lambda _: is_settled.set())
        self._holds = [*(earlier for earlier in self._holds if not earlier.done()), holding]
        # A server that is silent or fails here also fails the weight sync that follows, and then counts as lost.
        is_settled.wait(HEALTH_SECONDS)
        with suppress(CallFailed, TimeoutError):
            holding.result(timeout=0)


class ServerPool:
    """Servers that the run started are restarted when lost. One given by URL is left out until it answers again."""

    def __init__(
        self,
        config: RolloutConfig,
        agents: Sequence[Agent],
        given_urls: Sequence[str],
        sharing: Sharing,
        folder: Path,
        stop: Stop,
    ) -> None:
        """`folder` is where weights wait, if they go as files."""
        self._config = config
        self._agents = agents
        self._given_urls = [url.rstrip("/") for url in given_urls]
        self._sharing = sharing
        self._folder = folder
        self._stop = stop
        self._holds = ServerHolds()
        self._restarts = 0
        self._is_asleep = False
        self.roster = Roster()
        self.urls: tuple[str, ...] = ()  # those that were healthy after the last `make_ready`

    @property
    def size(self) -> int:
        return len(self._agents) + len(self._given_urls)

    @property
    def has_losses(self) -> bool:
        return bool(self.roster.lost)

    def close(self) -> None:
        self._holds.close()

    def version(self, step: int) -> str:
        """Names this run's weights after a step, so that no other run's can pass for them."""
        return f"{step}@{self._holds.run_name}"

    def hold(self, reader: str = "") -> None:
        """Takes the healthy servers that were given by URL for this run alone. Raises if another run has one.

        Commands that change no weights give a `reader` name instead, and those of one name share the servers.
        """
        for url in self.urls:
            if url in self._given_urls:
                self._holds.hold(url, reader)

    def first_loss(self) -> tuple[str, str]:
        """Returns a lost server's URL and the reason, for an error message."""
        return next(iter(self.roster.lost.items()))

    def mark_lost(self, reasons: Mapping[str, str]) -> None:
        for url, reason in reasons.items():
            self.roster.mark_lost(url, reason)

    def destination(self) -> Destination:
        """Tells the actor where to publish."""
        bucket_mb = self._config.bucket_mb if self._sharing.on_gpu else min(self._config.bucket_mb, CPU_BUCKET_MB)
        return Destination(
            urls=self._healthy(),
            restarts=self._restarts,
            transport=self._sharing.transport,
            bucket_bytes=bucket_mb * 2**20,
            folder=self._folder,
            timeout=self._config.timeout_seconds,
            are_waking=self._sharing.colocated,
        )

    def client[Kind: Client](self, kind: type[Kind], max_requests: int) -> Kind:
        """Returns a client, to be opened. Servers that fail its requests count as lost."""
        return kind(self.roster, max_requests, self._config.timeout_seconds)

    def check_health(self) -> None:
        """Counts the servers that do not answer as lost."""
        self.mark_lost(dict.fromkeys(self._silent(self._healthy()), "it does not answer"))

    def make_ready(self) -> None:
        """Restarts the lost servers, and waits until enough answer. A restarted one needs weights, and then `admit`."""
        self._stop.check()
        self.check_health()
        lost = self.roster.take_losses()
        action = " Restarting it." if self._agents else ""
        for url, reason in lost.items():
            warn(f"Lost the server at {url}: {reason}.{action}")
        restarted = [agent for agent in self._agents if agent.url in lost or agent.is_halted]
        for agent in restarted:
            agent.restart()
            self._is_asleep = False
        self._restarts += len(lost)
        if not self._agents:
            self.urls = self._await_given()
        elif not self.urls:
            self.urls = self._await_own(self._agents)
        elif restarted:
            self.urls = self._await_own(restarted)
            self.check_health()  # The others may have been generating all that time.

    def admit(self) -> None:
        """Lets clients ask the healthy servers."""
        self.roster.admit(self.urls)

    def sleep(self, keep_weights: bool) -> None:
        """Has the servers free their GPUs. One that is lost may still hold its memory, so it is ended."""
        self.roster.admit(())
        if not self._is_asleep:
            self._call(partial(ServerApi.sleep, keep_weights=keep_weights))
            self._is_asleep = True
        halt_all([agent for agent in self._agents if agent.url in self.roster.lost], ServerError)

    def wake_weights(self) -> None:
        """Has the sleeping servers allocate their weights. Unless those were kept, they then hold no values."""
        self._is_asleep = False
        self._call(ServerApi.wake_weights)

    def wake_cache(self) -> None:
        self._call(ServerApi.wake_cache)

    def _call(self, call: Call[None]) -> None:
        calls = Calls(self._healthy(), self._config.timeout_seconds, self._stop.is_due)
        calls.on_each(call)
        self.mark_lost(calls.failures)

    def _healthy(self) -> tuple[str, ...]:
        return tuple(url for url in self.urls if url not in self.roster.lost)

    def _await_own(self, starting: Sequence[Agent]) -> tuple[str, ...]:
        """Waits until these servers answer, and returns the addresses of all."""
        deadline = time.monotonic() + START_SECONDS
        while True:
            urls = {agent: url for agent in self._agents if (url := agent.url)}
            if len(urls) == len(self._agents) and not self._silent([urls[agent] for agent in starting]):
                return tuple(urls.values())
            self._stop.check()
            for agent in starting:
                agent.check(ServerError)
            _pause_before(deadline, [str(agent.log) for agent in starting])

    def _await_given(self) -> tuple[str, ...]:
        given = self._given_urls
        # At the start every one is awaited, so that a mistyped address is noticed. Later one is enough.
        needed = 1 if self.urls else len(given)
        deadline = time.monotonic() + self._config.timeout_seconds
        while True:
            silent = self._silent(given)
            healthy = tuple(url for url in given if url not in silent)
            if len(healthy) >= needed:
                return healthy
            self._stop.check()
            _pause_before(deadline, silent)

    def _silent(self, urls: Sequence[str]) -> list[str]:
        calls = Calls(urls, min(HEALTH_SECONDS, self._config.timeout_seconds))
        calls.on_each(ServerApi.check_health)
        return list(calls.failures)


def _pause_before(deadline: float, silent: Sequence[str]) -> None:
    """Sleeps until the next poll. Past the deadline it raises, and names the `silent` servers."""
    if time.monotonic() > deadline:
        raise ServerError(f"Servers did not come up in time: {', '.join(silent)}.")
    time.sleep(POLL_SECONDS)
