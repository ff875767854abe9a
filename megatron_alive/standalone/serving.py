"""Opens and serves what `alive eval` or `alive play` is pointed at: a model, a checkpoint, a run, or a server."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_alive.base.errors import UserError
from megatron_alive.base.stop import Stop
from megatron_alive.base.terminal import warn
from megatron_alive.checkpoint.fingerprint import model_fingerprint, unchecked_fingerprint
from megatron_alive.checkpoint.manifest import is_megatron
from megatron_alive.config.layout import server_problems
from megatron_alive.config.schema import Config, RolloutConfig
from megatron_alive.config.variants import RunModel
from megatron_alive.driver.inputs import ModelInputs
from megatron_alive.driver.policies import Policies
from megatron_alive.driver.processes import running_policies
from megatron_alive.evaluation.answer_keys import digest
from megatron_alive.models.architecture import read_architecture
from megatron_alive.models.locate import ASSETS, locate_model
from megatron_alive.process.machine import visible_gpus
from megatron_alive.process.placement import local_placement
from megatron_alive.records.folder import RunFolder, named_weights
from megatron_alive.rollout.api import Served, what_is_served
from megatron_alive.rollout.command import FP8_METHOD
from megatron_alive.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class NamedModel:
    name: str
    folder: Path  # for a running server, it need only hold the tokenizer
    fingerprint: str
    tokenizer: Tokenizer
    served: Served | None = None  # what a running server says of itself

    @property
    def context(self) -> int:
        """Returns a running server's longest sequence, and 0 for any other model."""
        return self.served.context if self.served else 0


def open_named_model(model: RunModel, rollout: RolloutConfig) -> NamedModel:
    if model.given_urls:
        return open_served_model(model.given_urls, tokenizer=model.path)
    if not model.path:
        raise UserError("model.path is not set. Give a model or a recipe, or a running server in rollout.urls.")
    return open_local_model(model.path, rollout)


def open_local_model(name: str, rollout: RolloutConfig) -> NamedModel:
    """Finds weights that servers with these settings can load. A run stands for its newest weights."""
    folder = named_weights(locate_model(name), prefer_export=True)
    architecture = read_architecture(folder)
    if problems := list(server_problems(rollout.tensor, architecture, rollout)):
        raise UserError(*problems)
    shown = str(folder) if Path(name).expanduser().exists() else name
    return NamedModel(shown, folder, model_fingerprint(folder, architecture), Tokenizer(folder))


def open_tokenizer(name: str) -> Tokenizer:
    """Opens the tokenizer of a model or a run, without fetching any weights."""
    return Tokenizer(named_weights(locate_model(name, ASSETS), prefer_export=True))


def open_served_model(urls: tuple[str, ...], tokenizer: str) -> NamedModel:
    """Asks running servers what they serve. The tokenizer is that model's, unless another folder is named."""
    served = what_is_served(urls)
    try:
        folder = locate_model(tokenizer or served.path, ASSETS)
    except UserError as error:
        raise UserError(*error.problems, "The server's tokenizer is needed here: name it in model.path.") from None
    if not tokenizer and is_megatron(folder):
        raise UserError(f"A server of a Megatron checkpoint has random weights until a run publishes. Score {folder}.")
    weights = ""
    with suppress(UserError):  # They need not be on this machine.
        weights = unchecked_fingerprint(folder, read_architecture(folder))
    name = f"{served.name} at {urls[0]}"
    if published := served.published:
        warn(f"A run has replaced the weights of {name}. Restart the server to get the model's own.")
        name, weights = f"{name}, with a run's weights of step {published}", published
    return NamedModel(name, folder, f"{served.path} {weights} {served.context}", Tokenizer(folder), served)


def serving_of(served: Served) -> dict[str, Any]:
    """Returns what `own_serving` does, for a running server. What the server does not tell is None."""
    weights = None
    if os.path.isdir(served.path):  # noqa: PTH112 (Path's own raises for a name that is too long)
        with suppress(UserError):  # The model's `folder` may be another, which only lends its tokenizer.
            weights = unchecked_fingerprint(Path(served.path), read_architecture(Path(served.path)))
    settings = served.settings
    method = settings.get("quantization")
    quantised = {"quantization": "fp8" if method == FP8_METHOD else method} if method else {}
    # The head's dtype is among the overrides in `settings`.
    return {"dtype": settings.get("dtype"), "float32_head": None, "server": digest([weights, settings])} | quantised


@contextmanager
def serving(config: Config, models: Sequence[ModelInputs], folder: RunFolder, stop: Stop) -> Iterator[Policies]:
    """Yields once every model can generate. It starts servers for those that have none running."""
    placement = local_placement([inputs.model for inputs in models], config.rollout, visible_gpus())
    with running_policies(config, models, placement, folder, stop) as policies:
        asyncio.run(policies.publish(0))
        yield policies
