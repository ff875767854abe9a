"""A model's pool of vLLM servers. It alone knows which of them are healthy, and it restarts the others."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import httpx

from megatron_alive.base.errors import ServerError, UserError
from megatron_alive.base.key import authorization
from megatron_alive.base.open_files import raise_if_our_own
from megatron_alive.base.stop import Stop
from megatron_alive.base.terminal import warn
from megatron_alive.config.schema import RolloutConfig
from megatron_alive.process.agent import Agent, halt_all
from megatron_alive.process.sharing import Sharing
from megatron_alive.rollout import sleeping
from megatron_alive.rollout.client import Client
from megatron_alive.rollout.holding import ServerHolds
from megatron_alive.rollout.request import Destination
from megatron_alive.rollout.roster import Roster

START_SECONDS = 1800
POLL_SECONDS = 0.25
HEALTH_SECONDS = 30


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
        return Destination(
            urls=self._healthy(),
            restarts=self._restarts,
            transport=self._sharing.transport,
            bucket_bytes=self._config.bucket_mb * 2**20,
            folder=self._folder,
            timeout=self._config.timeout_seconds,
            are_waking=self._sharing.colocated,
        )

    def client[Kind: Client](self, kind: type[Kind], max_requests: int) -> Kind:
        """Returns a client, to be opened. Servers that fail its requests count as lost."""
        return kind(self.roster, max_requests, self._config.timeout_seconds)

    def check_health(self) -> None:
        """Counts the servers that do not answer as lost."""
        silent = [url for url in self._healthy() if not self._answers(url)]
        self.mark_lost(dict.fromkeys(silent, "it does not answer"))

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
            self._call(sleeping.SLEEP_KEEPING_WEIGHTS if keep_weights else sleeping.SLEEP)
            self._is_asleep = True
        halt_all([agent for agent in self._agents if agent.url in self.roster.lost], ServerError)

    def wake_weights(self) -> None:
        """Has the sleeping servers allocate their weights. Unless those were kept, they then hold no values."""
        self._is_asleep = False
        self._call(sleeping.WAKE_WEIGHTS)

    def wake_cache(self) -> None:
        self._call(sleeping.WAKE_CACHE)

    def _call(self, call: sleeping.Call) -> None:
        self.mark_lost(sleeping.call_all(self._healthy(), call, self._config.timeout_seconds, self._stop))

    def _healthy(self) -> tuple[str, ...]:
        return tuple(url for url in self.urls if url not in self.roster.lost)

    def _await_own(self, starting: Sequence[Agent]) -> tuple[str, ...]:
        """Waits until these servers answer, and returns the addresses of all."""
        deadline = time.monotonic() + START_SECONDS
        while True:
            urls = {agent: url for agent in self._agents if (url := agent.url)}
            if len(urls) == len(self._agents) and all(self._answers(urls[agent]) for agent in starting):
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
            healthy = tuple(filter(self._answers, given))
            if len(healthy) >= needed:
                return healthy
            self._stop.check()
            _pause_before(deadline, [url for url in given if url not in healthy])

    def _answers(self, url: str) -> bool:
        try:
            response = httpx.get(
                f"{url}/health",
                headers=authorization(),
                timeout=min(HEALTH_SECONDS, self._config.timeout_seconds),
                trust_env=False,
                verify=url.startswith("https"),  # Without certificates to load, this takes 1 ms instead of 20.
            )
        except httpx.HTTPError as error:
            raise_if_our_own(error)
            return False
        if response.status_code == 401:
            raise UserError(
                f"The server at {url} refused the key. Set ALIVE_KEY to the value that it was started with."
            )
        return response.is_success


def _pause_before(deadline: float, silent: Sequence[str]) -> None:
    """Sleeps until the next poll. Past the deadline it raises, and names the `silent` servers."""
    if time.monotonic() > deadline:
        raise ServerError(f"Servers did not come up in time: {', '.join(silent)}.")
    time.sleep(POLL_SECONDS)
