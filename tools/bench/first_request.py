"""Middleware that notes a server's first generation request, and answers none. It suits earlier commits too."""

import asyncio
import json
import os
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import megatron_alive
from megatron_alive.base.atomic import write_atomically

NOTE_VARIABLE = "BENCH_FIRST_REQUEST"
ROUTES = "/inference/v1/generate", "/v1/completions"


class Noting:
    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app
        self._note = Path(os.environ[NOTE_VARIABLE])

    async def __call__(self, scope: dict[str, Any], receive: object, send: object) -> None:
        if scope.get("path") not in ROUTES:
            return await self._app(scope, receive, send)
        if not self._note.exists():
            note = {"arrived": time.monotonic(), "package": megatron_alive.__file__}
            write_atomically(self._note, json.dumps(note).encode())
        await asyncio.Event().wait()
