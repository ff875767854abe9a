"""Stand-in servers that take as long as batched decoding would. Their replies are short, but are timed as long ones."""

import asyncio
import heapq
import json
import random
import socket
import sys
import time
from pathlib import Path

import orjson
from aiohttp import web

from megatron_alive.base.open_files import raise_file_limit
from megatron_alive.text.tokenizer import Tokenizer
from tools.bench.stand_in import replies

TICK_SECONDS = 0.005
# Lengths are log-normal, with this median as a fraction of their limit, and this sigma. One in twenty is cut off.
MEDIAN_LENGTH, SIGMA = 0.35, 0.64
REPLY_TOKENS = 48


class TimedServer:
    def __init__(self, step_seconds: list[float], pools: dict[bool, list[bytes]]) -> None:
        """`step_seconds[n]` is the time in which each of n + 1 sequences gets one more token."""
        self._step_seconds = step_seconds
        self._pools = pools
        self._running: list[tuple[float, int, asyncio.Future[None]]] = []  # by the decoding step at which each ends
        self._steps = 0.0
        self._version = ""
        self._is_paused = False
        self.tokens = 0.0

    def advance(self, seconds: float) -> None:
        while self._running and seconds > 0 and not self._is_paused:
            batch = len(self._running)
            step_seconds = self._step_seconds[batch - 1]
            steps = min(seconds / step_seconds, self._running[0][0] - self._steps)
            self._steps += steps
            self.tokens += steps * batch
            seconds -= steps * step_seconds
            if self._running[0][0] > self._steps + 1e-9:
                return
            heapq.heappop(self._running)[2].set_result(None)

    async def handle(self, request: web.Request) -> web.Response:
        if request.path == "/inference/v1/generate":
            return await self._generate(orjson.loads(await request.read())["sampling_params"])
        if request.path == "/publishing":  # This stands for all the routes of a weight sync.
            self._is_paused = True
            await asyncio.sleep(float(request.query["seconds"]))
            self._version, self._is_paused = request.query["version"], False
        status = "awake" if request.query.get("tags") == "kv_cache" else "sleeping"
        return web.json_response({"status": status, "tokens": self.tokens})

    async def _generate(self, sampling: dict[str, int]) -> web.Response:
        share = min(1.0, MEDIAN_LENGTH * random.Random(sampling["seed"]).lognormvariate(0, SIGMA))
        ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._running, (self._steps + share * sampling["max_tokens"], id(ended), ended))
        await asyncio.shield(ended)
        pool = self._pools["logprobs" in sampling]
        spans = orjson.dumps([{"version": self._version, "start": 0}])
        body = pool[sampling["seed"] % len(pool)].replace(b'"weight_versions":null', b'"weight_versions":' + spans)
        return web.Response(body=body, content_type="application/json")


async def main(model: str, count: str) -> None:
    """Reads the times of a decoding step from its input, and prints the servers' ports when they are ready."""
    raise_file_limit()
    tokenizer, step_seconds = Tokenizer(Path(model)), json.loads(sys.stdin.readline())
    reply = replies(tokenizer, REPLY_TOKENS)
    pools = {wanted: [reply(seed, wanted) for seed in range(256)] for wanted in (False, True)}
    servers, ports = [TimedServer(step_seconds, pools) for _ in range(int(count))], []
    for server in servers:
        runner, listener = web.ServerRunner(web.Server(server.handle)), socket.create_server(("127.0.0.1", 0))  # type: ignore[arg-type]
        await runner.setup()
        await web.SockSite(runner, listener, backlog=1024).start()
        ports.append(listener.getsockname()[1])
    print(json.dumps(ports), flush=True)
    last = time.monotonic()
    while True:
        await asyncio.sleep(TICK_SECONDS)
        now = time.monotonic()
        for server in servers:
            server.advance(now - last)
        last = now


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
