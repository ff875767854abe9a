"""How requests leave a failed server, against stand-ins that fail on demand."""

import asyncio
import errno
import socket
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as StandIn

from megatron_alive.base.errors import RunError, ServerError, ServersLost, UserError
from megatron_alive.rollout.client import Client, Slots
from megatron_alive.rollout.request import Affinity, Completion, Request
from megatron_alive.rollout.roster import Roster


def answering(token, version="1"):
    async def handle(_):
        choice = {"token_ids": [token], "logprobs": {"content": [{"logprob": -1}]}, "finish_reason": "stop"}
        return web.json_response(
            {"choices": [choice | {"weight_versions": [{"version": version, "start": 0}]}], "usage": {}}
        )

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


@asynccontextmanager
async def serving(*handlers, timeout=600):
    async with AsyncExitStack() as stack:
        urls = []
        for handler in handlers:
            app = web.Application()
            app.router.add_post("/inference/v1/generate", handler)
            urls.append(str((await stack.enter_async_context(StandIn(app))).make_url("")))
        roster = Roster(urls)
        yield await stack.enter_async_context(Client(roster, 2, timeout)), roster


def request(max_tokens=1, **options):
    return Request(np.ones(1, np.int32), max_tokens, 1.0, 0, versions={"1": 1, "2": 2}, **options)


def ask(*handlers, requests=None, timeout=600):
    async def run():
        async with serving(*handlers, timeout=timeout) as (client, roster):
            completions = await asyncio.gather(*map(client.generate, requests or [request() for _ in range(6)]))
            return [int(completion.ids[0]) for completion in completions], len(roster.lost)

    return asyncio.run(run())


def test_a_task_goes_to_the_least_loaded_server_and_stays_there():
    long, short, third = Affinity(), Affinity(), Affinity()
    requests = [
        request(size, affinity=task) for size, task in ((9, long), (2, short), (2, third), (9, long), (30, short))
    ]
    assert ask(answering(0), answering(1), requests=[*requests, request()]) == ([0, 1, 1, 0, 1, 0], 0)


def test_each_token_gets_the_step_of_its_weights():
    async def spanning(_):
        spans = [{"version": "1", "start": 0, "end": 2}, {"version": "2", "start": 2, "end": 3}]
        choice = {"token_ids": [7, 8, 9], "logprobs": None, "finish_reason": "length", "weight_versions": spans}
        return web.json_response({"choices": [choice], "usage": {}})

    async def run():
        async with serving(spanning) as (client, _):
            return await client.generate(request(3))

    completion = asyncio.run(run())
    assert completion.versions.tolist() == [1, 1, 2]
    assert completion.stopped_at((*"abcd", "8"), str).versions.tolist() == [1, 1]


def test_a_client_takes_up_a_server_that_has_come_back_and_leaves_one_that_the_pool_has_lost():
    async def run():
        async with serving(hanging, answering(1), timeout=4) as (client, roster):
            first, second = roster.serving
            roster.admit([first])
            waiting = asyncio.create_task(client.generate(request()))
            await asyncio.sleep(0.1)
            roster.mark_lost(first, "it refused the weights")
            roster.admit([first, second])
            return (await waiting).server == second, roster.take_losses() == {first: "it refused the weights"}

    assert asyncio.run(run()) == (True, True)


def test_an_earlier_steps_requests_get_a_slot_first_and_a_cancelled_one_keeps_none():
    async def run():
        slots, order = Slots(1), []

        async def use(step):
            await slots.acquire(step)
            order.append(step)
            slots.release()

        await slots.acquire(0)
        tasks = [asyncio.create_task(use(step)) for step in (5, 1, 4, 2, 3)]
        await asyncio.sleep(0)
        tasks[3].cancel()  # while it waits
        slots.release()
        tasks[1].cancel()  # when it has just been given the slot
        await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 5)
        return order

    assert asyncio.run(run()) == [3, 4, 5]


@pytest.mark.parametrize("fault", [hanging, dying, failing(500), answering(9, version="0")])
def test_a_server_that_hangs_dies_fails_or_is_stale_loses_its_requests_to_another(fault):
    assert ask(fault, answering(1), timeout=2) == ([1] * 6, 1)


def test_a_server_that_is_paused_for_its_weights_is_not_taken_to_hang():
    async def run():
        resumed = asyncio.Event()

        async def paused(request):
            await resumed.wait()
            return await answering(1)(request)

        async with serving(paused, timeout=0.8) as (client, roster):
            with roster.pausing():
                waiting = asyncio.create_task(client.generate(request()))
                await asyncio.sleep(2)
                resumed.set()
                return (await waiting).ids.tolist(), roster.lost

    assert asyncio.run(run()) == ([1], {})


def test_a_server_that_answers_another_client_is_not_taken_to_hang():
    async def run():
        released = asyncio.Event()

        async def holding_long_ones(request):
            if (await request.json())["sampling_params"]["max_tokens"] > 1:
                await released.wait()
            return await answering(1)(request)

        async with serving(holding_long_ones, timeout=2) as (client, roster), Client(roster, 2, 600) as other:
            waiting = asyncio.create_task(client.generate(request(2)))
            for _ in range(30):
                await other.generate(request())
                await asyncio.sleep(0.1)
            released.set()
            return (await waiting).ids.tolist(), roster.lost

    assert asyncio.run(run()) == ([1], {})


def test_losing_all_servers_and_a_refused_request_are_told_apart():
    with pytest.raises(ServersLost):
        ask(dying)
    with pytest.raises(RunError, match="400: the cause"):
        ask(failing(400))
    with pytest.raises(UserError, match="refused the key"):
        ask(failing(401))


def test_a_connection_that_the_server_had_closed_does_not_lose_the_server():
    """A server closes idle connections, which a client whose event loop was held up has not noticed."""
    used, answer = set(), answering(1)

    async def once_for_each_connection(request):
        if request.transport in used:
            return await dying(request)
        used.add(request.transport)
        return await answer(request)

    assert ask(once_for_each_connection) == ([1] * 6, 0)


def test_our_own_want_of_sockets_is_not_blamed_on_a_server(monkeypatch):
    def connect(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(socket.socket, "connect", connect)
    with pytest.raises(ServerError, match=r"Too many open files\. The servers are not at fault"):
        ask(answering(1))


@pytest.mark.parametrize(("hard", "fewest", "most"), [(4096, 512, 512), (1024, 400, 448)])
def test_the_file_limit_is_raised_and_requests_stay_under_it(hard, fewest, most):
    script = f"""
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, {hard}))
from megatron_alive.rollout.client import requests_per_server
print(requests_per_server(512, servers=2), resource.getrlimit(resource.RLIMIT_NOFILE)[0])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    each, limit = map(int, result.stdout.split())
    assert fewest <= each <= most and limit == hard
    assert ("ulimit -Hn" in result.stderr) == (each < 512)


@pytest.mark.parametrize(("said", "kept"), [("abXYcd", "abXY"), ("aZbXY", "aZ"), ("abXY", "abXY"), ("abX", None)])
def test_stop_texts_past_the_servers_four_cut_the_output_where_the_server_would(said, kept):
    ids = np.frombuffer(said.encode(), np.uint8).astype(np.int32)
    whole = Completion(ids, np.zeros(len(ids), np.float32), cut_off=True)
    cut = whole.stopped_at((*"1234", "XY", "Z"), lambda ids: bytes(ids).decode())
    assert bytes(cut.ids.tolist()).decode() == (kept or said)
    assert (len(cut.logprobs), cut.cut_off) == (len(cut.ids), kept is None)
