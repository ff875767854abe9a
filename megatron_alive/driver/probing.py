"""Tries the teacher or an external constructor with one message, before the run takes any GPU."""

import asyncio
import sys
import tempfile
from pathlib import Path

from megatron_alive.base.errors import UserError
from megatron_alive.base.stop import Stop
from megatron_alive.base.tasks import run_with_checks
from megatron_alive.base.terminal import warn
from megatron_alive.config.schema import EndpointConfig
from megatron_alive.rollout.endpoint import Endpoint, EndpointRefusal
from megatron_alive.rollout.replies import Replies, Reply
from megatron_alive.text.thinking import strip_thinking


def probe_endpoint(name: str, settings: EndpointConfig, stop: Stop) -> None:
    """Raises a UserError if it refuses the key, model or options. One that is down is awaited, as during the run."""

    async def probe(scratch: Path) -> Reply:
        async with Endpoint(name, settings, Replies(scratch / "probe.jsonl")) as endpoint:
            return await run_with_checks(endpoint.probe(), stop.check)

    print(f"Trying the {name} at {settings.url}.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            reply = asyncio.run(probe(Path(scratch)))
        except EndpointRefusal as refusal:
            raise UserError(str(refusal)) from None
    if reply.cut_off and not strip_thinking(reply.text).strip():
        warn(
            f"The {name} spent all of {name}.max_tokens ({settings.max_tokens}) on thinking about a trivial message. "
            f"Raise that, or turn its thinking down in {name}.options."
        )
