"""Streams the rows of a CSV file, after finding its delimiter and its header."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

from megatron_alive.corpus.decoding import Text
from megatron_alive.corpus.document import MAX_RECORD, TOO_LARGE
from megatron_alive.corpus.json_records import IsHeader
from megatron_alive.errors import UserError

DELIMITERS = ",;\t|"
# In a file of one column, a comma that is not in quotes is text.
NO_DELIMITER = "\x1f"
HEADER_WITHIN_LINES = 30


@dataclass(frozen=True)
class _Candidate:
    line: int
    delimiter: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [cell.strip().strip('"') for cell in self.cells]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.names))

    @property
    def is_padded(self) -> bool:
        return any(self.cells[1:]) and all(cell.startswith(" ") for cell in self.cells[1:] if cell)

    @property
    def looks_like_names(self) -> bool:
        return all(re.search(r"[^\W\d]", name) and not name.endswith(":") for name in self.names if name)


def csv_records(text: Text, is_header: IsHeader) -> Iterator[tuple[str, dict[str, str]]]:
    csv.field_size_limit(MAX_RECORD)
    lines = enumerate(text.lines(), start=1)
    first = next((numbered for numbered in lines if numbered[1].strip()), None)
    if first is None:
        return
    start = [first, *islice(lines, HEADER_WITHIN_LINES)]
    header = _find_header(start, is_header)
    names = header.names
    if not is_header(names):
        yield f"line {header.line}", dict.fromkeys(names, "")  # It is refused there, by its columns.
    needed = max((index + 1 for index, name in enumerate(names) if name), default=0)
    for number, row in _rows(text, chain(start[header.line - first[0] + 1 :], lines), header):
        cells = [cell.strip(" \t\ufeff") for cell in row]
        if any(cells) and cells != names:  # Joined files repeat their header.
            if len(row) < needed or any(cells[len(names) :]):
                raise UserError(
                    f"{text.path}, line {number} has {len(row)} field(s), but the header has {len(names)}. "
                    f"A field that holds {header.delimiter!r} or a line break needs double quotes around it."
                )
            yield f"line {number}", dict(zip(names, row, strict=False))


def _rows(text: Text, lines: Iterator[tuple[int, str]], header: _Candidate) -> Iterator[tuple[int, list[str]]]:
    """Files with tabs or one column are often written without quoting, so there a stray quotation mark is text."""
    width = len(header.cells)
    delimiter = header.delimiter if width > 1 else NO_DELIMITER
    taken: list[tuple[int, str]] = []
    again: deque[tuple[int, str]] = deque()

    def feed() -> str:
        taken.append(again.popleft() if again else next(lines))
        return taken[-1][1]

    while True:
        taken.clear()
        try:
            row = next(
                csv.reader(iter(feed, None), delimiter=delimiter, skipinitialspace=header.is_padded, strict=True)
            )
            swallows_rows = len(taken) > 1 and all(line.count("\t") == width - 1 for _, line in taken)
            is_unquoted = delimiter == "\t" and swallows_rows
        except StopIteration:
            return
        except csv.Error as error:
            is_unquoted = delimiter in ("\t", NO_DELIMITER) and "limit" not in str(error)
            if not is_unquoted:
                problem = TOO_LARGE if "limit" in str(error) else "has a quotation mark that is not closed or doubled"
                raise UserError(f"{text.path}, line {taken[0][0]} {problem}.") from None
        if is_unquoted:
            row = taken[0][1].removesuffix("\n").split(delimiter)
            again.extendleft(reversed(taken[1:]))
        yield taken[0][0], row


def _find_header(start: list[tuple[int, str]], is_header: IsHeader) -> _Candidate:
    """The fullest line that names the wanted columns and is no row of a table that began above it."""
    candidates = [
        candidate
        for number, line in start
        for delimiter in DELIMITERS
        if (
            candidate := _Candidate(number, delimiter, next(csv.reader([line[:10_000]], delimiter=delimiter), []))
        ).filled
    ]

    def is_row(candidate: _Candidate) -> bool:
        return any(
            (above.delimiter, len(above.cells)) == (candidate.delimiter, len(candidate.cells))
            and above.line < candidate.line
            and above.filled >= max(2, len(above.cells) - 1)
            and above.looks_like_names
            and above.is_padded <= candidate.is_padded  # A title has a space after its comma.
            for above in candidates
        )

    def fits_next_row(candidate: _Candidate) -> bool:
        below = csv.reader([line for number, line in start if number > candidate.line], delimiter=candidate.delimiter)
        return len(next((row for row in below if any(row)), candidate.cells)) == len(candidate.cells)

    named = [c for c in candidates if is_header(c.names) and not is_row(c)]
    if named:
        first = named[0].line
        rivals = [c for c in named if c.line == first or (c.looks_like_names and not c.is_padded and fits_next_row(c))]
        return min(rivals, key=lambda candidate: (-candidate.filled, candidate.line, -len(candidate.cells)))
    return min(candidates, key=lambda c: (c.filled == 1, c.line, -c.filled), default=_Candidate(start[0][0], ",", []))
