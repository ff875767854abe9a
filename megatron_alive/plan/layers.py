"""Whose layers a plan is for, Transformer Engine's or torch's. They keep different tensors for the backward pass."""

import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from megatron_alive.config.schema import Config

Layers = Literal["transformer_engine", "torch"]
LAYER_NAMES: dict[Layers, str] = {"transformer_engine": "Transformer Engine's layers", "torch": "torch's layers"}
# `make setup` puts Transformer Engine's Python there, without its kernels, and off the path on which Megatron looks.
SET_UP_FOLDER = Path(sys.prefix) / "transformer-engine"


def planned_layers(config: Config) -> Layers:
    """Returns the layers that `actor.kernels` asks for. For `auto`, those that a run from this environment takes."""
    if config.actor.kernels == "auto":
        return "transformer_engine" if _installed_folder() else "torch"
    return config.actor.kernels


def transformer_engine_folder() -> Path | None:
    """Returns the folder that holds its Python package, if there is one. Nothing is imported."""
    return _installed_folder() or (SET_UP_FOLDER if SET_UP_FOLDER.is_dir() else None)


@cache
def _installed_folder() -> Path | None:
    package = find_spec("transformer_engine")
    return Path(package.origin).parents[1] if package and package.origin else None
