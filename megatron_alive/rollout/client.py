"""Generates on a pool of vLLM servers, token ids in and out. A lost server's requests go to another."""

import asyncio
import heapq
import time
from functools import cache, partial
from itertools import count
from typing import Any, Self

import msgspec
import numpy as np

from megatron_alive.base.errors import RunError, ServersLost, UserError
from megatron_alive.base.json_files import decode_array
from megatron_alive.base.open_files import free_sockets
from megatron_alive.base.tasks import off_the_loop
from megatron_alive.base.terminal import warn
from megatron_alive.objective.samples import Routes
from megatron_alive.rollout.api import Call, CallFailed, ServerApi
from megatron_alive.rollout.request import Affinity, Completion, Request
from megatron_alive.rollout.roster import Roster

SHORT_REPLY_BYTES = 2**14  # To read one takes the event loop less time than to hand it to a thread.


def requests_per_server(wanted: int, servers: int, other_sockets: int = 0) -> int:
    """Returns how many requests may be in flight to each server: `wanted`, unless there are too few sockets."""
    possible = max(1, (free_sockets() - other_sockets) // max(1, servers))
    if possible < wanted:
        _warn_of_the_limit(wanted, servers)
    return min(wanted, possible)


@cache  # so that it is said once
def _warn_of_the_limit(wanted: int, servers: int) -> None:
    warn(
        f"The hard limit on open files leaves no room for {wanted} requests to each of {servers} server(s), so fewer "
        "are sent at once, which is slower. Raise `ulimit -Hn`, or lower rollout.max_requests."
    )


class Slots:
    """A semaphore with priorities. An earlier step's reviews must not queue behind a later step's solutions."""

    def __init__(self, size: int) -> None:
        self._free = size
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []
        self._arrivals = count()

    async def acquire(self, priority: int) -> None:
        if self._free:
            self._free -= 1
            return
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (priority, next(self._arrivals), turn))
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # It was given a slot just before.
                self.release()
            raise

    def release(self) -> None:
        while self._waiting:
            *_, turn = heapq.heappop(self._waiting)
            if not turn.cancelled():
                turn.set_result(None)
                return
        self._free += 1


class _Server:
    def __init__(self, url: str, max_requests: int) -> None:
        self.url = url
        self.api = ServerApi(url)
        self.slots = Slots(max_requests)
        self.load = 0  # the most tokens that its requests may still generate, with those that wait for a slot
        self.given = 0  # the same for all the requests that it has ever been given
        self.in_flight = 0
        self.last_answer = time.monotonic()
        self.is_closed = False


class _WrongReply(Exception):
    """A server has answered, but aborted the request or used other weights."""


class Client:
    """Asks whichever servers the roster has at the time, so it outlives their restarts and changes of weights."""

    def __init__(self, roster: Roster, max_requests: int, timeout: float) -> None:
        self._roster = roster
        self._max_requests = max_requests
        self._timeout = timeout
        self._servers: dict[str, _Server] = {}  # those that have been asked

    async def __aenter__(self) -> Self:
        self._watch = asyncio.create_task(self._notice_hangs())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._watch.cancel()
        await self._close(list(self._servers.values()))

    async def close_idle_connections(self) -> None:
        """Gives back the sockets to servers that have no work."""
        await self._close([server for server in self._servers.values() if not server.load])

    async def generate(self, request: Request) -> Completion:
        """Tries one server after another until one completes the request. Raises ServersLost if none is left."""
        while True:
            server = self._choose_server(request.affinity)
            server.load += request.max_tokens
            server.given += request.max_tokens
            try:
                content = await self._ask(server, partial(self._send, request), request.priority)
            finally:
                server.load -= request.max_tokens
            if content is None:
                continue
            try:
                if len(content) < SHORT_REPLY_BYTES:
                    return _read_completion(content, request, server.url)
                return await off_the_loop(_read_completion, content, request, server.url)
            except _WrongReply as error:
                self._roster.mark_lost(server.url, str(error))

    def _choose_server(self, affinity: Affinity) -> _Server:
        """Returns the server of this affinity. If that has none yet, or a lost one, it gets the least loaded."""
        serving = self._roster.serving
        if not serving:
            raise ServersLost
        if affinity.url is None or affinity.url not in serving:
            affinity.url = min(map(self._server, serving), key=lambda server: (server.load, server.given)).url
        return self._server(affinity.url)

    def _server(self, url: str) -> _Server:
        if url not in self._servers:
            self._servers[url] = _Server(url, self._max_requests)
        return self._servers[url]

    async def _send(self, request: Request, server: ServerApi) -> bytes:
        return await server.generate(request)

    async def _ask[Reply](self, server: _Server, call: Call[Reply], priority: int = 0) -> Reply | None:
        """Returns the server's reply, or None if the server is lost."""
        await server.slots.acquire(priority)
        if not server.in_flight:
            server.last_answer = time.monotonic()
        server.in_flight += 1
        try:
            if server.is_closed or server.url not in self._roster.serving:
                return None
            with self._roster.asking(server.url):
                reply = await call(server.api)
        except CallFailed as failure:
            if 0 < failure.status < 500:
                raise RunError(f"The server at {server.url} refused a request; {failure}") from None
            self._lose(server, str(failure))
            return None
        finally:
            server.in_flight -= 1
            server.slots.release()
        return reply

    def _lose(self, server: _Server, reason: str) -> None:
        # Requests to a server that is lost already fail one by one, perhaps while the pool is bringing it back.
        if not server.is_closed and server.url in self._roster.serving:
            self._roster.mark_lost(server.url, reason)

    async def _notice_hangs(self) -> None:
        """Gives up a busy server that stays silent. One request alone may rightly wait long behind others."""
        while True:
            await asyncio.sleep(min(1.0, self._timeout / 4))
            for server in self._servers.values():
                # Its requests may queue behind another client's, so an answer to anyone counts.
                server.last_answer = max(server.last_answer, self._roster.answered_at.get(server.url, 0.0))
                if self._roster.is_paused:
                    server.last_answer = time.monotonic()
                elif server.in_flight and time.monotonic() - server.last_answer > self._timeout:
                    self._lose(server, f"it gave no answer for {self._timeout:g} s")
            await self._close([server for url, server in self._servers.items() if url not in self._roster.serving])

    async def _close(self, servers: list[_Server]) -> None:
        """Closes the connections to these servers. Requests that still wait for them go elsewhere."""
        for server in servers:
            server.is_closed = True
            del self._servers[server.url]
        for server in servers:
            await server.api.aclose()


class CompletionsClient(Client):
    """Generates by the routes that every vLLM server has, without log-probabilities or the weights' version."""

    async def _send(self, request: Request, server: ServerApi) -> bytes:
        return await server.complete(request)

    async def context(self) -> int:
        """Returns the longest sequence that all the servers take."""
        models = [await self._ask(self._server(url), ServerApi.model) for url in self._roster.serving]
        if not any(models):
            raise ServersLost
        return min(model["max_model_len"] for model in models if model)


# What we read of a reply. Most of its bytes repeat each token's log-probability, and msgspec skips those.
class _Token(msgspec.Struct, gc=False):
    logprob: float


class _Logprobs(msgspec.Struct):
    content: list[_Token] | None = None


class _VersionSpan(msgspec.Struct):
    version: str
    start: int


class _Choice(msgspec.Struct):
    finish_reason: str | None
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    weight_versions: list[_VersionSpan] | None = None
    routed_experts: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens_details: dict[str, Any] | None = None


class _Reply(msgspec.Struct):
    choices: list[_Choice]
    usage: _Usage


def _read_completion(content: bytes, request: Request, url: str) -> Completion:
    reply = msgspec.json.decode(content, type=_Reply)
    choice = reply.choices[0]
    spans = choice.weight_versions or ()
    names = {span.version for span in spans}
    has_right_weights = not request.versions or (names and names <= request.versions.keys())
    if choice.finish_reason not in ("stop", "length") or not has_right_weights:
        raise _WrongReply(f"it ended with {choice.finish_reason!r}, at weight version {names}")

    ids = np.array(choice.token_ids, np.int32)
    versions = None
    if request.versions:
        versions = np.zeros_like(ids)
        for span in spans:
            versions[span.start :] = request.versions[span.version]
    tokens = (choice.logprobs and choice.logprobs.content) or ()
    prompt_details = reply.usage.prompt_tokens_details or {}
    return Completion(
        ids=ids,
        logprobs=np.array([token.logprob for token in tokens], np.float32),
        cut_off=choice.finish_reason == "length",
        versions=versions,
        routes=_read_routes(choice, len(request.prompt_ids) + len(ids) - 1, url) if request.wants_routes else None,
        server=url,
        cached_tokens=prompt_details.get("cached_tokens") or 0,
    )


def _read_routes(choice: _Choice, tokens: int, url: str) -> Routes:
    if not choice.routed_experts:
        raise UserError(
            f"actor.replay_routing is sampler, but the server at {url} does not say which experts it chose. "
            "Start `alive serve` with that setting too."
        )
    routes = decode_array(choice.routed_experts)
    if len(routes) < tokens:
        raise _WrongReply(f"it sent the routes of {len(routes)} tokens, and not of {tokens}")
    return routes[:tokens]  # The engine may have gone on before it heard of a stop text.
