"""Prints above any progress bar. Control characters are replaced, since models and documents can hold them."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

from tqdm import tqdm

# Control characters but for tab and line feed, marks that reorder text, and halves of surrogate pairs.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def say(text: str) -> None:
    tqdm.write(printable(text))
    sys.stdout.flush()


def warn(text: str) -> None:
    tqdm.write(f"Warning: {printable(text)}", file=sys.stderr)


class _Forgiving:
    """A stream that drops what it cannot write."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()


@contextmanager
def forgiving_output() -> Iterator[None]:
    """Lets work go on when a pipe or a terminal has closed, or a log's disk is full, whoever prints."""
    try:
        with redirect_stdout(_Forgiving(sys.stdout)), redirect_stderr(_Forgiving(sys.stderr)):
            yield
    finally:
        drop_unwritable_output()


def drop_unwritable_output() -> None:
    """Python flushes both streams as it exits, and would change the exit status if that failed."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def text_table(rows: Sequence[dict[str, str]]) -> str:
    """Returns a Markdown table with its columns lined up. A row may lack some of the columns."""
    widths: dict[str, int] = {}
    for row in rows:
        for name, cell in row.items():
            widths[name] = max(widths.get(name, len(name)), len(cell))

    def line(row: dict[str, str]) -> str:
        cells = [row.get(name, "").ljust(width) for name, width in widths.items()]
        return f"| {' | '.join(cells)} |"

    header = {name: name for name in widths}
    rule = {name: "-" * width for name, width in widths.items()}
    return "\n".join(line(row) for row in [header, rule, *rows])


def printable(text: str) -> str:
    """Replaces what a terminal would obey, and the bytes of a file's name that are no text."""
    return UNPRINTABLE.sub("�", text)


def escape_in_json(line: str) -> str:
    """Escapes what a terminal would obey and `json.dumps` leaves as it is. The line still decodes to the same text."""
    return UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", line)
