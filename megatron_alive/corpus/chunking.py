"""Cuts a long document into chunks that fit a token limit."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

import regex

from megatron_alive.text.search import Span
from megatron_alive.text.words import WORD

# A text of fewer words leaves too little around a mask to make a task.
FEWEST_WORDS = 5
_WORD = regex.compile(WORD)

# The places to cut, from best to worst.
PARAGRAPH_END = regex.compile(r"\n[ \t]*\n")
SENTENCE_END = regex.compile(r"[.!?…]['\"”’)\]]*+(?=\s)|[。！？।؟]['\"”’」』)]*+")
LINE_END = regex.compile(r"\n")
WORD_END = regex.compile(r"\s")
# The first character of each. Searching backwards for the whole of a sentence's end is quadratic in a run of quotes.
_FIRST_CHARACTER = {
    PARAGRAPH_END: regex.compile(r"\n", regex.REVERSE),
    SENTENCE_END: regex.compile(r"[.!?…。！？।؟]", regex.REVERSE),
    LINE_END: regex.compile(r"\n", regex.REVERSE),
    WORD_END: regex.compile(r"\s", regex.REVERSE),
}
# Where a chunk starts: at the next text, with its indentation if it begins a line.
INDENTED_TEXT = regex.compile(r"^[ \t]*\S|\S", regex.MULTILINE)

TokenStarts = Callable[[str], Sequence[int]]


def chunk_spans(text: str, limit: int, token_starts: TokenStarts) -> Iterator[Span]:
    """Yields the start and end of each chunk of at most `limit` tokens. Only white space between chunks is lost."""
    # Most documents are short, and a token has at least one byte, so they need no tokenizer.
    starts = [] if len(text.encode()) < limit else token_starts(text)
    position = 0
    while first := INDENTED_TEXT.search(text, position):
        start = first.start()
        first_token_over = bisect_left(starts, start) + limit
        end = starts[first_token_over] if first_token_over < len(starts) else len(text)
        while True:
            position = end if end == len(text) else _best_break(text, start, end)
            chunk = text[start:position].rstrip()
            # On its own a chunk can tokenise differently at its edges, so it is shortened until it really fits.
            if not starts or len(chunk) <= 1 or len(token_starts(chunk)) <= limit:
                break
            end = start + len(chunk) - 1
        if chunk:
            yield start, start + len(chunk)


def _best_break(text: str, start: int, end: int) -> int:
    """Returns the position of the last break of the best kind that there is between `start` and `end`."""
    # A paragraph end in the first quarter is passed over, or a heading would become a chunk of its own.
    first_quarter = start + (end - start) // 4
    searches = ((PARAGRAPH_END, first_quarter), (SENTENCE_END, start), (LINE_END, start), (WORD_END, start))
    for pattern, earliest in searches:
        # The search sees one character past the end, which may be the white space that follows a word or sentence.
        for first in _FIRST_CHARACTER[pattern].finditer(text, earliest, end + 1):
            found = pattern.match(text, first.start(), end + 1)
            if found and (found.end() <= end or found.group().isspace()):
                return found.end()
    return max(end, start + 1)


def pieces(text: str, characters: int) -> Iterator[Span]:
    """Yields spans as `chunk_spans` does, but with a limit in characters, so that no tokenizer is needed."""
    return chunk_spans(text, characters, lambda part: range(len(part)))


def is_scrap(text: str) -> bool:
    """Tells whether the text has too few words to make a task."""
    return _few_words(text) < FEWEST_WORDS


def _few_words(text: str) -> int:
    """Counts the words, up to FEWEST_WORDS."""
    return len(list(islice(_WORD.finditer(text), FEWEST_WORDS)))


def without_scraps(text: str, spans: Iterable[Span], limit: int, token_starts: TokenStarts) -> list[Span]:
    """Joins each chunk of very few words to its neighbour. If the two do not fit the limit, it cuts them anew."""

    def fewest_words(parts: list[Span]) -> int:
        return min(_few_words(text[start:end]) for start, end in parts)

    def fit(parts: list[Span]) -> bool:
        return all(len(token_starts(text[start:end])) <= limit for start, end in parts)

    chunks: list[Span] = []
    for span in spans:
        chunks.append(span)
        pair = chunks[-2:]
        if len(pair) < 2 or fewest_words(pair) >= FEWEST_WORDS:
            continue
        joined = (pair[0][0], pair[1][1])
        if fit([joined]):
            chunks[-2:] = [joined]
            continue
        halves = _halves(text, *joined)
        if fewest_words(halves) > fewest_words(pair) and fit(halves):
            chunks[-2:] = halves
    return chunks


def _halves(text: str, start: int, end: int) -> list[Span]:
    """Cuts a span in two, at the best break in its middle half."""
    quarter = (end - start) // 4
    cut = _best_break(text, start + quarter, end - quarter - 1)
    second = INDENTED_TEXT.search(text, cut, end)
    return [(start, start + len(text[start:cut].rstrip())), (second.start() if second else end, end)]
