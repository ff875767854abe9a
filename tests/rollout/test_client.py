"""How requests leave a failed server, against stand-ins that fail on demand."""

import asyncio
from contextlib import AsyncExitStack

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as StandIn

from megatron_alive.errors import RunError
from megatron_alive.rollout.client import Client, ServersLost
from megatron_alive.rollout.request import Request


def answering(token, version="1"):
    async def handle(_):
        choice = {"token_ids": [token], "logprobs": {"content": [{"logprob": -1}]}, "finish_reason": "stop"}
        return web.json_response({"choices": [choice | {"weight_versions": [{"version": version}]}], "usage": {}})

    return handle


async def hanging(_):
    await asyncio.Event().wait()


async def dying(request):
    request.transport.abort()
    return web.Response()


def failing(status):
    async def handle(_):
        return web.Response(status=status, text="the cause")

    return handle


def ask(*handlers, timeout=600):
    async def run():
        async with AsyncExitStack() as stack:
            urls = []
            for handler in handlers:
                app = web.Application()
                app.router.add_post("/inference/v1/generate", handler)
                urls.append(str((await stack.enter_async_context(StandIn(app))).make_url("")))
            client = await stack.enter_async_context(Client(urls, "1", 2, timeout))
            requests = [Request(np.ones(1, np.int32), 1, 1.0, 0, affinity=n) for n in range(6)]
            return [int(c.ids[0]) for c in await asyncio.gather(*map(client.generate, requests))], len(client.lost)

    return asyncio.run(run())


def test_a_document_stays_on_its_server():
    assert ask(answering(0), answering(1)) == ([0, 1] * 3, 0)


@pytest.mark.parametrize("fault", [hanging, dying, failing(500), answering(9, version="0")])
def test_a_server_that_hangs_dies_fails_or_is_stale_loses_its_requests_to_another(fault):
    assert ask(fault, answering(1), timeout=2) == ([1] * 6, 1)


def test_losing_all_servers_and_a_refused_request_are_told_apart():
    with pytest.raises(ServersLost):
        ask(dying)
    with pytest.raises(RunError, match="400: the cause"):
        ask(failing(400))
