"""Searches a normalised copy of a document, and tells where the matches lie in the document itself."""

import re
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import regex
from numpy.typing import NDArray

Span = tuple[int, int]
# What Unicode normalisation may change as a whole: a character with its marks, or the parts of a Korean syllable.
# In a `simple` run, of ASCII, Russian or Chinese, each character becomes one, whatever its neighbours are.
_MARK = r"[\p{M}\u1160-\u11ff\uff9e\uff9f]"
_UNIT = regex.compile(rf"(?s)(?P<simple>[\x00-\x7f\u0410-\u044f\u4e00-\u9fff]+)(?!{_MARK})|.{_MARK}*")
_OTHER_WHITE_SPACE = re.compile(r"[^\S ]")
_FURTHER_SPACE = re.compile(r" (?<=  )")  # A pattern that starts with its literal is found faster.
_NO_EDGE = -1  # for a place within what one unit became, such as the middle of the ligature ﬁ


@dataclass(frozen=True)
class Normalised:
    """A copy of a document in which each run of white space is one space."""

    text: str
    # For each character of `text`, where in the document a match starts that starts with it, or ends that ends with it.
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]

    @classmethod
    def of(cls, document: str, normalise: Callable[[str], str] = str) -> Self:
        """Makes the copy, and passes each character with its marks through `normalise`, which may fold its case."""
        pieces = []
        starts, ends = array("q"), array("q")
        offsets = array("q", np.arange(len(document) + 1, dtype=np.int64).tobytes())
        for unit in _UNIT.finditer(document):
            piece = normalise(unit[0])
            pieces.append(piece)
            start, end = unit.span()
            if unit["simple"]:
                starts += offsets[start:end]
                ends += offsets[start + 1 : end + 1]
            else:
                within = [_NO_EDGE] * (len(piece) - 1)
                starts.extend([start, *within])
                ends.extend([*within, end])
        text = _OTHER_WHITE_SPACE.sub(" ", "".join(pieces))
        return cls(text, np.asarray(starts), np.asarray(ends)).without(_FURTHER_SPACE)

    def without(self, pattern: re.Pattern[str]) -> Self:
        """Returns a copy that lacks the pattern's matches, each of which must be one character."""
        pieces = pattern.split(self.text)
        if len(pieces) == 1:
            return self
        matches = np.cumsum([len(piece) + 1 for piece in pieces[:-1]]) - 1
        return type(self)("".join(pieces), np.delete(self.starts, matches), np.delete(self.ends, matches))

    def in_document(self, start: int, end: int) -> Span | None:
        """Returns the span of the document that became this span of the copy, if there is one."""
        span = int(self.starts[start]), int(self.ends[end - 1])
        return None if _NO_EDGE in span else span

    def find(self, wanted: str) -> Iterator[Span]:
        """Yields each span of the document that became `wanted`."""
        for start in occurrences(wanted, self.text):
            if span := self.in_document(start, start + len(wanted)):
                yield span


def occurrences(wanted: str, text: str) -> Iterator[int]:
    """Yields the start of every occurrence, also of those that overlap, in linear time."""
    start = text.find(wanted) if wanted else -1
    step = len(wanted)  # from the occurrence before
    while start >= 0:
        yield start
        # Occurrences that overlap by half show that `wanted` repeats itself, so only its last repeat needs comparing.
        if 2 * step <= len(wanted) and text.startswith(wanted[-step:], start + len(wanted)):
            start += step
        else:
            following = text.find(wanted, start + 1)
            step = following - start
            start = following
