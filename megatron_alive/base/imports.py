"""Spares a process the imports that it has no use for, and the garbage collections among the others."""

import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

USUAL_THRESHOLDS = gc.get_threshold()
# More objects than any of our processes makes while it imports.
OBJECTS_BETWEEN_COLLECTIONS = 5_000_000


def postpone_collections() -> None:
    """Collecting among the imports' objects, which nearly all stay, would take a fifth of the imports' time."""
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)


def resume_collections() -> None:
    """Later collections leave out all that has been made so far."""
    gc.freeze()
    gc.set_threshold(*USUAL_THRESHOLDS)


@contextmanager
def hidden(*packages: str) -> Iterator[None]:
    """A library that is imported meanwhile finds these packages missing, unless they have been imported already."""
    absent = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(absent))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]


def keep_transformers_to_tokenizers() -> None:
    """Has transformers do without torch for the rest of this process, so that it can load tokenizers but no models.

    It would import torch, torchvision and their compiler for a tokenizer, which takes longer than all a run's checks.
    """
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # The hub's client comes with it, and reads this only once.
    with hidden("torch"):
        logging.disable(logging.WARNING)  # It warns that torch is missing.
        try:
            import_module("transformers")
        finally:
            logging.disable(logging.NOTSET)
