"""ALIVE training on Megatron-Core and vLLM. The public names are those in `__all__`, and `launch.nemo.add_training`."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"
__all__ = ["Config", "RunError", "UserError", "load_config", "train"]

_HOMES = {"Config": "config", "RunError": "errors", "UserError": "errors", "load_config": "config", "train": "loop"}


def __getattr__(name: str) -> Any:
    """On demand, because the launcher's environment and vLLM's import this package without its dependencies."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
