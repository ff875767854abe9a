"""The corpus as an endless, seeded sequence of chunks."""

import hashlib
from array import array
from collections.abc import Callable, Sequence

import numpy as np
from tqdm import tqdm

from megatron_alive.corpus.chunking import chunk_spans
from megatron_alive.corpus.jsonl import JsonLines
from megatron_alive.errors import UserError


class Corpus:
    """Holds only where each chunk lies. The n-th document depends on n and the seed alone, so there is no state."""

    def __init__(self, file: JsonLines, limit: int, token_starts: Callable[[str], Sequence[int]], seed: int) -> None:
        self._file, self._seed = file, seed
        self.records = self.empty_records = 0
        places, digest = array("q"), hashlib.sha256()
        for offset, text in tqdm(file, "Reading the corpus", unit=" documents", delay=2, leave=False, disable=None):
            self.records += 1
            self.empty_records += not text.strip()
            digest.update(text.encode() + b"\0")
            for start, end in chunk_spans(text, limit, token_starts):
                places.extend((offset, start, end))
        if not places:
            raise UserError(f"{file.path} holds no document with any text.")
        self.fingerprint = digest.hexdigest()[:16]
        self._places = np.frombuffer(places, np.int64).reshape(-1, 3)
        self._epoch, self._order = -1, np.arange(0)

    def __len__(self) -> int:
        return len(self._places)

    def documents(self, first: int, count: int) -> list[str]:
        return [self._document(number) for number in range(first, first + count)]

    def _document(self, number: int) -> str:
        epoch, place = divmod(number, len(self))
        if epoch != self._epoch:
            # RandomState, because only its stream is promised never to change between numpy's versions.
            seed = [self._seed % 2**32, self._seed >> 32, epoch]
            self._epoch, self._order = epoch, np.random.RandomState(seed).permutation(len(self))
        offset, start, end = self._places[self._order[place]].tolist()
        return self._file.at(offset)[start:end]
