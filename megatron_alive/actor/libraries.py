"""Loads Transformer Engine ahead of Megatron, whose own import would end in a traceback if that is broken."""

import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec

PACKAGE = "transformer_engine"


@cache
def load_transformer_engine() -> str | None:
    """Returns why an installed Transformer Engine does not load. It is then hidden, as if it were not installed."""
    if find_spec(PACKAGE) is None:
        return None
    try:
        import_module(f"{PACKAGE}.pytorch")
    except Exception as error:  # It reports a missing or mismatched library with errors of many kinds.
        loaded = [name for name in sys.modules if name.startswith(f"{PACKAGE}.")]
        sys.modules.update(dict.fromkeys([PACKAGE, *loaded]))  # type: ignore[arg-type]
        return f"{type(error).__name__}: {error}"
    return None
