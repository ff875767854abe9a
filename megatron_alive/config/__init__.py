"""Settings: their schema, the recipes that fill them, and the rules between them."""

from megatron_alive.config.recipes import load_config
from megatron_alive.config.schema import Config

__all__ = ["Config", "load_config"]
