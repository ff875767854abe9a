"""Middleware that asks for the run's key on every route, lets one run at a time hold the server, and describes it.

vLLM's own --api-key leaves the weight routes open.
"""

import asyncio
import hmac
import json
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from megatron_alive.base.key import authorization
from megatron_alive.rollout.vllm_plugin import HOLD_ROUTE, RUN_HEADER, SETTINGS_ROUTE

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
# A byte is sent to the holder this often, so that TCP notices if its whole machine has gone.
KEEP_ALIVE_SECONDS = 10


class Guard:
    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app
        self._expected = authorization()["Authorization"].encode()
        self._holder: bytes | None = None

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        headers = dict(scope.get("headers", ()))
        has_key = hmac.compare_digest(headers.get(b"authorization", b""), self._expected)
        if has_key and scope["path"] == HOLD_ROUTE:
            await self._hold(headers.get(RUN_HEADER.encode(), b""), receive, send)
        elif has_key and scope["path"] == SETTINGS_ROUTE:
            await _reply(send, HTTPStatus.OK, _settings(scope["app"].state.vllm_config))
        elif has_key or scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await _reply(send, HTTPStatus.UNAUTHORIZED, b"The key in ALIVE_KEY is not this server's.")

    async def _hold(self, run: bytes, receive: Receive, send: Send) -> None:
        """The hold ends with its connection, so a run that is killed leaves none behind."""
        if self._holder == run:
            return await _reply(send, HTTPStatus.NO_CONTENT, b"")
        if self._holder is not None:
            return await _reply(send, HTTPStatus.CONFLICT, self._holder)
        self._holder = run
        hung_up = asyncio.create_task(_until_disconnect(receive))
        try:
            await send({"type": "http.response.start", "status": HTTPStatus.OK.value, "headers": []})
            while not hung_up.done():
                await send({"type": "http.response.body", "body": b" ", "more_body": True})
                await asyncio.wait([hung_up], timeout=KEEP_ALIVE_SECONDS)
        finally:
            self._holder = None
            hung_up.cancel()


def _settings(config: Any) -> bytes:
    """vLLM's own /server_info also lists the installed packages, and fails in an environment without pip."""
    model = config.model_config
    settings = {
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization": model.quantization,
        "cache_dtype": config.cache_config.cache_dtype,
        "overrides": model.hf_overrides,
    }
    return json.dumps(settings, default=str).encode()


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _reply(send: Send, status: HTTPStatus, body: bytes) -> None:
    await send({"type": "http.response.start", "status": status.value, "headers": []})
    await send({"type": "http.response.body", "body": body})
