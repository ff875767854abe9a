"""What `alive eval` is pointed at: a model, a checkpoint, a run, or a running server."""

import asyncio
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from megatron_alive.base.errors import RunError, ServersLost, UserError
from megatron_alive.base.key import authorization
from megatron_alive.base.terminal import warn
from megatron_alive.checkpoint.fingerprint import model_fingerprint, unchecked_fingerprint
from megatron_alive.checkpoint.manifest import is_megatron
from megatron_alive.config.layout import server_problems
from megatron_alive.evaluation.answer_keys import digest
from megatron_alive.models.architecture import read_architecture
from megatron_alive.models.locate import ASSETS, locate_model
from megatron_alive.records.folder import RunFolder, warn_if_stale_export
from megatron_alive.rollout.client import CompletionsClient
from megatron_alive.rollout.roster import Roster
from megatron_alive.rollout.vllm_plugin import SETTINGS_ROUTE
from megatron_alive.text.tokenizer import Tokenizer

REQUEST_SECONDS = 60


@dataclass(frozen=True)
class EvalModel:
    name: str
    folder: Path  # for a running server, it need only hold the tokenizer
    fingerprint: str
    tokenizer: Tokenizer
    urls: tuple[str, ...] = ()
    context: int = 0  # a running server's longest sequence; 0 for any other model
    served_path: str = ""  # the folder or the name from which a running server loaded its model


def open_local_model(name: str, tensor: int) -> EvalModel:
    """Finds weights that servers of this tensor parallelism can load. A run stands for its newest weights."""
    folder = _newest_weights(locate_model(name))
    warn_if_stale_export(folder)
    architecture = read_architecture(folder)
    if problems := list(server_problems(tensor, architecture)):
        raise UserError(*problems)
    shown = str(folder) if Path(name).expanduser().exists() else name
    return EvalModel(shown, folder, model_fingerprint(folder, architecture), Tokenizer(folder))


def open_tokenizer(name: str) -> Tokenizer:
    """Opens the tokenizer of a model or a run, without fetching any weights."""
    return Tokenizer(_newest_weights(locate_model(name, ASSETS)))


def _newest_weights(folder: Path) -> Path:
    return RunFolder(folder).newest_weights(prefer_export=True) if RunFolder(folder).is_run() else folder


def open_served_model(urls: tuple[str, ...], tokenizer: str) -> EvalModel:
    """Asks running servers what they serve. The tokenizer is that model's, unless another folder is named."""
    name, root, context, published = asyncio.run(_listing(urls))
    try:
        folder = locate_model(tokenizer or root, ASSETS)
    except UserError as error:
        raise UserError(*error.problems, "The server's tokenizer is needed here: name it in model.path.") from None
    if not tokenizer and is_megatron(folder):
        raise UserError(f"A server of a Megatron checkpoint has random weights until a run publishes. Score {folder}.")
    weights = ""
    with suppress(UserError):  # They need not be on this machine.
        weights = unchecked_fingerprint(folder, read_architecture(folder))
    name = f"{name} at {urls[0]}"
    if published:
        warn(f"A run has replaced the weights of {name}. Restart the server to get the model's own.")
        name, weights = f"{name}, with a run's weights of step {published}", published
    return EvalModel(name, folder, f"{root} {weights} {context}", Tokenizer(folder), urls, context, root)


def serving_of(model: EvalModel) -> dict[str, Any]:
    """Returns what `own_serving` does, for a running server. What the server does not tell is None."""
    weights = None
    if os.path.isdir(model.served_path):  # noqa: PTH112 (Path's own raises for a name that is too long)
        with suppress(UserError):  # `model.folder` may be another one, which only lends its tokenizer.
            weights = unchecked_fingerprint(Path(model.served_path), read_architecture(Path(model.served_path)))
    settings = _server_settings(model.urls[0])
    # The head's dtype is among the overrides in `settings`.
    return {"dtype": settings.get("dtype"), "float32_head": None, "server": digest([weights, settings])}


def _server_settings(url: str) -> dict[str, Any]:
    """Returns nothing for a server that this project did not start. vLLM's usual routes do not tell them."""
    route = url.rstrip("/") + SETTINGS_ROUTE
    try:
        reply = httpx.get(route, headers=authorization(), timeout=REQUEST_SECONDS, trust_env=False)
    except httpx.HTTPError as error:
        raise UserError(f"No vLLM server is ready at {url}: {type(error).__name__}.") from None
    with suppress(TypeError, ValueError):
        return dict(reply.json()) if reply.is_success else {}
    return {}


async def _listing(urls: tuple[str, ...]) -> tuple[str, str, int, str]:
    """Returns the name, the path and the context length of the servers' model, and any version that a run sent."""
    roster = Roster(url.rstrip("/") for url in urls)
    async with CompletionsClient(roster, 1, REQUEST_SECONDS) as client:
        try:
            model = (await client.models())[0]
            return model["id"], model["root"], model["max_model_len"], ", ".join(await client.published_versions())
        except ServersLost:
            url, reason = next(iter(roster.lost.items()))
            raise UserError(f"No vLLM server is ready at {url}: {reason}.") from None
        except (LookupError, TypeError, ValueError, RunError):
            raise UserError(f"{urls[0]} answers, but not as a vLLM server does.") from None
