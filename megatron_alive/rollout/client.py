"""Generates on a pool of vLLM servers, token ids in and out. A lost server's requests go to another."""

import asyncio
import time
from contextlib import suppress
from functools import cache
from typing import Any, Self

import numpy as np
import orjson

from megatron_alive.base.arrays import decode_array
from megatron_alive.base.errors import RunError, ServersLost, UserError
from megatron_alive.base.open_files import free_sockets
from megatron_alive.base.tasks import off_the_loop
from megatron_alive.base.terminal import warn
from megatron_alive.objective.samples import Routes
from megatron_alive.rollout.request import SERVER_STOP_TEXTS, Affinity, Completion, Request
from megatron_alive.rollout.roster import Roster
from megatron_alive.rollout.slots import Slots

UNPUBLISHED = "default"  # vLLM's version for the weights that it loaded itself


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


class _Server:
    def __init__(self, url: str, max_requests: int) -> None:
        # Imported here, so that a replay, and with it the trainer's tests and benchmarks, need no aiohttp.
        from megatron_alive.rollout.connection import Connection

        self.url = url
        self.connection = Connection(url)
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
        route, body = self._route_and_body(request)
        while True:
            server = self._choose_server(request.affinity)
            server.load += request.max_tokens
            server.given += request.max_tokens
            try:
                content = await self._ask(server, route, body, request.priority)
            finally:
                server.load -= request.max_tokens
            if content is None:
                continue
            try:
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

    def _route_and_body(self, request: Request) -> tuple[str, dict[str, Any]]:
        sampling = _sampling(request) | {"detokenize": bool(request.stop_texts)}
        if request.wants_logprobs:
            sampling["logprobs"] = 0
        if not request.wants_routes:  # A server that records routes always sends the response's.
            sampling["routed_experts_prompt_start"] = len(request.prompt_ids) - 1
        return "/inference/v1/generate", {"token_ids": request.prompt_ids, "sampling_params": sampling}

    async def _ask(self, server: _Server, route: str, body: dict[str, Any] | None, priority: int = 0) -> bytes | None:
        """Returns the server's reply, or None if the server is lost."""
        await server.slots.acquire(priority)
        if not server.in_flight:
            server.last_answer = time.monotonic()
        server.in_flight += 1
        try:
            if server.is_closed or server.url not in self._roster.serving:
                return None
            data = orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY) if body else None
            with self._roster.asking(server.url):
                status, content = await server.connection.request(route, data)
        except ConnectionError as error:
            self._lose(server, f"it stopped answering ({error})")
            return None
        finally:
            server.in_flight -= 1
            server.slots.release()
        server.last_answer = time.monotonic()
        if status == 200:
            return content
        answer = f"it answered {status}: {content[:500].decode(errors='replace')}"
        if status == 401:
            raise UserError(f"The server at {server.url} refused the key. Set ALIVE_KEY to the one that it has.")
        if status < 500:
            raise RunError(f"The server at {server.url} refused a request; {answer}")
        self._lose(server, answer)
        return None

    def _lose(self, server: _Server, reason: str) -> None:
        # Requests to a server that is lost already fail one by one, perhaps while the pool is bringing it back.
        if not server.is_closed and server.url in self._roster.serving:
            self._roster.mark_lost(server.url, reason)

    async def _notice_hangs(self) -> None:
        """Gives up a busy server that stays silent. One request alone may rightly wait long behind others."""
        while True:
            await asyncio.sleep(min(1.0, self._timeout / 4))
            for server in self._servers.values():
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
            await server.connection.close()


class CompletionsClient(Client):
    """Generates by the routes that every vLLM server has, without log-probabilities or the weights' version."""

    def _route_and_body(self, request: Request) -> tuple[str, dict[str, Any]]:
        # Without these, a server that we did not start would take them from the model's generation_config.json.
        neutral = {"top_k": 0, "min_p": 0, "repetition_penalty": 1}
        body = {"prompt": request.prompt_ids, "return_token_ids": True} | neutral | _sampling(request)
        return "/v1/completions", body

    async def models(self) -> list[dict[str, Any]]:
        """Returns the description of its model from each server that answers."""
        models = []
        for url in self._roster.serving:
            if listing := await self._ask(self._server(url), "/v1/models", None):
                models.append(orjson.loads(listing)["data"][0])
        if not models:
            raise ServersLost
        return models

    async def published_versions(self) -> list[str]:
        """Returns the versions that runs have sent these servers. One that has its own weights has none."""
        versions = set()
        for url in self._roster.serving:
            with suppress(RunError):  # Only a server that can take weights has this route.
                info = await self._ask(self._server(url), "/weight_info", None)
                versions.add(orjson.loads(info)["weight_version"] if info else UNPUBLISHED)
        return sorted(versions - {UNPUBLISHED})


def _read_completion(content: bytes, request: Request, url: str) -> Completion:
    reply = orjson.loads(content)
    choice = reply["choices"][0]
    spans = choice.get("weight_versions") or ()
    names = {span["version"] for span in spans}
    has_right_weights = not request.versions or (names and names <= request.versions.keys())
    if choice["finish_reason"] not in ("stop", "length") or not has_right_weights:
        raise _WrongReply(f"it ended with {choice['finish_reason']!r}, at weight version {names}")

    ids = np.array(choice["token_ids"], np.int32)
    versions = None
    if request.versions:
        versions = np.zeros_like(ids)
        for span in spans:
            versions[span["start"] :] = request.versions[span["version"]]
    tokens = choice["logprobs"]["content"] if choice["logprobs"] else ()
    prompt_details = reply["usage"].get("prompt_tokens_details") or {}
    return Completion(
        ids=ids,
        logprobs=np.array([token["logprob"] for token in tokens], np.float32),
        cut_off=choice["finish_reason"] == "length",
        versions=versions,
        routes=_read_routes(choice, len(request.prompt_ids) + len(ids) - 1, url) if request.wants_routes else None,
        server=url,
        cached_tokens=prompt_details.get("cached_tokens") or 0,
    )


def _read_routes(choice: dict[str, Any], tokens: int, url: str) -> Routes:
    if not choice.get("routed_experts"):
        raise UserError(
            f"actor.replay_routing is sampler, but the server at {url} does not say which experts it chose. "
            "Start `alive serve` with that setting too."
        )
    routes = decode_array(choice["routed_experts"])
    if len(routes) < tokens:
        raise _WrongReply(f"it sent the routes of {len(routes)} tokens, and not of {tokens}")
    return routes[:tokens]  # The engine may have gone on before it heard of a stop text.


def _sampling(request: Request) -> dict[str, Any]:
    return {
        "max_tokens": request.max_tokens,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "seed": request.seed,
        "stop_token_ids": request.stop_ids,
        "stop": request.stop_texts[:SERVER_STOP_TEXTS],
        "skip_special_tokens": False,  # or a stop text could not be one
    }
