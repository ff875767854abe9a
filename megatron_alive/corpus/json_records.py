"""Streams the records of a JSON or JSON Lines file, whichever its name promises."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from megatron_alive.corpus.decoding import Text
from megatron_alive.corpus.document import MAX_RECORD, TOO_LARGE
from megatron_alive.corpus.files import suffix
from megatron_alive.errors import UserError

BLOCK = 2**20
# Files that were joined with `cat` keep their byte-order marks.
_SPACE = re.compile(r"[\s\ufeff]*")

IsHeader = Callable[[Iterable[str]], bool]


class _Scanner:
    def __init__(self, text: Text) -> None:
        self._text, self._buffer, self._at, self.line = text, "", 0, 1
        self._decoder = json.JSONDecoder()

    def peek(self) -> str:
        """The next character that is no white space. Empty at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                # No token spans lines, so more text can help only if the trouble is in the last one.
                if self._buffer.find("\n", error.pos) < 0:
                    if len(self._buffer) - self._at >= MAX_RECORD:
                        raise self.error(
                            f"{TOO_LARGE}. Put the records in a list at the top, or one on each line"
                        ) from None
                    if self._read_more():
                        continue
                last = self.line + self._buffer.count("\n", self._at, error.pos)
                where = f" on line {last}" * (last != self.line)
                found = self._buffer[error.pos : error.pos + 20].partition("\n")[0]
                raise self.error(f"is not JSON ({error.msg.removesuffix(' at')} at {found!r}{where})") from None
            except (RecursionError, ValueError):
                raise self.error("is nested too deeply, or holds too long a number") from None
            self._advance(end)
            return value

    def error(self, problem: str) -> UserError:
        return UserError(f"{self._text.path}, line {self.line} {problem}.")

    def _advance(self, end: int) -> None:
        self.line += self._buffer.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        more = self._text.read(max(BLOCK, len(self._buffer) - self._at))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)


def json_records(text: Text, is_header: IsHeader) -> Iterator[tuple[str, Any]]:
    scanner, is_first = _Scanner(text), True
    while scanner.peek():
        if scanner.take("["):
            while not scanner.take("]"):
                if not scanner.peek():
                    raise scanner.error("ends before its list does")
                yield f"line {scanner.line}", scanner.value()
                if not scanner.take(",") and scanner.peek() not in ("]", ""):
                    raise scanner.error("is not JSON (a comma is missing before it)")
        else:
            place, value = f"line {scanner.line}", scanner.value()
            is_alone = is_first and not scanner.peek() and isinstance(value, dict)
            if is_alone and (inner := _unwrap(value, is_header, suffix(text.path) == ".json")) is not None:
                yield from ((f"record {number}", record) for number, record in enumerate(inner, start=1))
            else:
                yield place, value
        is_first = False


def _unwrap(whole: dict[str, Any], is_header: IsHeader, may_wrap: bool) -> Iterable[Any] | None:
    """The records in a file's only object, if it holds a table and is not a record itself."""
    values = list(whole.values())
    lists = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
    if is_header(whole):
        if may_wrap and len(lists) == 1 and is_header(lists[0][0]):  # Its own text is then a title.
            return lists[0]
        if all(isinstance(column, list) and len(column) == len(values[0]) for column in values):
            return (dict(zip(whole, row, strict=True)) for row in zip(*values, strict=True))
        if all(isinstance(column, dict) for column in values):  # as pandas writes by default
            return ({name: column.get(row) for name, column in whole.items()} for row in values[0])
        return None
    if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list):
        return (
            dict(zip(whole["columns"], row, strict=False)) if isinstance(row, list) else row for row in whole["data"]
        )
    if len(lists) == 1:
        return lists[0]
    if values and all(isinstance(value, dict) for value in values):
        return values
    return values[0] if len(values) == 1 and isinstance(values[0], list) else None
