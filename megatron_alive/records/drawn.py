"""A run's record of the documents that it has drawn for training, which holds whatever becomes of its corpus.

The file is a stored format. It has one entry for each position in the run's sequence of chunks: the two numbers of a
`Mark`, as little-endian 64-bit integers. A step that is played again overwrites its entries.
"""

import os
from collections.abc import Sequence

import numpy as np

from megatron_alive.base.disk import explaining_a_full_disk
from megatron_alive.corpus.stream import Mark
from megatron_alive.records.folder import RunFolder

ENTRY = np.dtype(("<u8", 2))


def note_drawn(run: RunFolder, first: int, marks: Sequence[Mark]) -> None:
    """Records the pieces that the chunks from position `first` on came from."""
    if not run.path.is_dir():  # The run's inputs are only being looked at.
        return
    with explaining_a_full_disk(f"{run.drawn.name} was not written", run.path):
        descriptor = os.open(run.drawn, os.O_RDWR | os.O_CREAT, 0o666)
        with open(descriptor, "r+b") as file:  # noqa: PTH123 (no mode of Path's own creates a file and keeps its content)
            file.seek(first * ENTRY.itemsize)
            file.write(np.array(marks, ENTRY.base).tobytes())


class Drawn:
    """Reads the first `count` entries, or all of them."""

    def __init__(self, run: RunFolder, count: int | None) -> None:
        content = run.drawn.read_bytes() if run.drawn.is_file() else b""
        self._entries = np.frombuffer(content, ENTRY, len(content) // ENTRY.itemsize)[:count]
        # A run of an earlier release has no entries for the steps that it trained under that release.
        self.is_complete = len(self._entries) >= (count or 1) and bool(self._entries[:, 0].all())

    def among(self, marks: Sequence[Mark]) -> set[Mark]:
        """Returns those of the marks whose text, or whose group, was drawn."""
        known = np.isin(np.array(marks, ENTRY.base), self._entries[self._entries != 0])
        return {mark for mark, are_known in zip(marks, known, strict=True) if are_known.any()}
