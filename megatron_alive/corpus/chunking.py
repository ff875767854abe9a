"""Cuts a long document into chunks that fit a token limit."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence

import regex

# From the best place to cut to the worst: a paragraph's end, a sentence's, a line's, a word's.
BREAKS = [
    regex.compile(pattern, regex.REVERSE)
    for pattern in (r"\n[ \t]*\n", r"[.!?…]['\"”’)\]]*(?=\s)|[。！？।؟]['\"”’」』)]*", r"\n", r"\s")
]
INDENTED_TEXT = regex.compile(r"^[ \t]*\S|\S", regex.MULTILINE)


def chunk_spans(text: str, limit: int, token_starts: Callable[[str], Sequence[int]]) -> Iterator[tuple[int, int]]:
    """The start and end of each chunk. Only white space between chunks is lost."""
    # Most documents are short, and a token has at least one byte, so they need no tokenizer.
    starts = [] if len(text.encode()) < limit else token_starts(text)
    position = 0
    while first := INDENTED_TEXT.search(text, position):
        start = first.start()
        beyond = bisect_left(starts, start) + limit
        end = starts[beyond] if beyond < len(starts) else len(text)
        while True:
            position = end if end == len(text) else _best_break(text, start, end)
            chunk = text[start:position].rstrip()
            # On its own a chunk can tokenise differently at its edges.
            if not starts or len(chunk) <= 1 or len(token_starts(chunk)) <= limit:
                break
            end = start + len(chunk) - 1
        if chunk:
            yield start, start + len(chunk)


def _best_break(text: str, start: int, end: int) -> int:
    """The last break of the best kind. A heading's paragraph end is passed over, or it would be a chunk alone."""
    for pattern, earliest in zip(BREAKS, (start + (end - start) // 4, start, start, start), strict=True):
        for found in pattern.finditer(text, earliest, end + 1):
            if found.end() <= end or found.group().isspace():
                return found.end()
    return max(end, start + 1)


def pieces(text: str, characters: int) -> Iterator[tuple[int, int]]:
    """Cuts in the same places, by characters."""
    return chunk_spans(text, characters, lambda part: range(len(part)))
