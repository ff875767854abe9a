"""ALIVE training on Megatron-Core and vLLM. docs/interface.md lists the public names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron_alive.base.errors import RunError, UserError
    from megatron_alive.config.recipes import load_config
    from megatron_alive.config.schema import Config
    from megatron_alive.corpus.document import Document
    from megatron_alive.objective.policy_losses import Responses
    from megatron_alive.selfplay.own_rewards import Solution, Task
    from megatron_alive.standalone.stages import train

__version__ = "0.1.0"
__all__ = ["Config", "Document", "Responses", "RunError", "Solution", "Task", "UserError", "load_config", "train"]

_HOMES = {
    "Config": "config.schema",
    "Document": "corpus.document",
    "Responses": "objective.policy_losses",
    "RunError": "base.errors",
    "Solution": "selfplay.own_rewards",
    "Task": "selfplay.own_rewards",
    "UserError": "base.errors",
    "load_config": "config.recipes",
    "train": "standalone.stages",
}


def __getattr__(name: str) -> Any:
    """On demand, because the launcher's environment and vLLM's import this package without its dependencies."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
