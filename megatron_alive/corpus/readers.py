"""Reads a file's text, or its JSON or CSV records. Each record comes with its place, as "line 3"."""

import csv
import io
import json
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from megatron_alive.base.errors import UserError
from megatron_alive.corpus.document import MAX_RECORD, TOO_LARGE
from megatron_alive.corpus.wrappers import IsHeader, unwrap

BLOCK = 2**20  # characters
# An empty field or list takes one or two characters in a file, and many times that in memory.
MAX_DELIMITERS = 2_000_000  # in a row of CSV
MAX_CONTAINERS = 4_000_000  # the lists and objects in a record of JSON
MAX_HEADER = 2**18  # characters
LINES_ABOVE_HEADER = 30
DELIMITERS = "\t;|,"  # by preference, since a column's name holds a comma more often than any of the others
NO_DELIMITER = "\x1f"  # In a CSV file of one column, a comma is text.
COLUMN_NAME = re.compile(r"(?!.*[:.]$).*[^\W\d]")  # It has a letter, and does not end like a label or a sentence.
NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # a zero byte, or one that could not be decoded
NEXT_VALUE = re.compile(r"[^\s,\ufeff]")  # JSON files that were joined with `cat` keep their byte-order marks.
JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.?)*+"?')
LONGEST_JSON_WORD = len("-Infinity")

Records = Iterator[tuple[str, Any]]
Header = tuple[int, list[str], Any]  # its line, its names and its dialect


def read_text(path: Path, encoding: str, block: int | None = None) -> Iterator[str]:
    """Yields the decompressed and decoded text, in blocks of so many characters or else line by line."""
    from xopen import xopen

    try:
        # Given a descriptor, xopen goes by the content. Browsers unpack a download, but leave `.gz` in its name.
        with os.fdopen(os.open(path, os.O_RDONLY), "rb") as stored, xopen(stored, "rb", threads=0) as unpacked:
            unicode_form = json.detect_encoding(unpacked.peek(4))  # type: ignore[attr-defined]
            encoding = encoding if encoding and unicode_form == "utf-8" else unicode_form
            file, line = io.TextIOWrapper(unpacked, encoding, errors="surrogateescape"), 1
            while text := file.read(block) if block else file.readline(MAX_RECORD):
                if not block and len(text) == MAX_RECORD:
                    raise ValueError(f"line {line} {TOO_LARGE}")
                if (not text.isascii() or "\0" in text) and (bad := NOT_TEXT.search(text)):
                    line += text.count("\n", 0, bad.start())
                    raise ValueError(f"line {line} is not text in {encoding.upper()}. Name another in data.encoding")
                yield text
                line += text.count("\n")
    except Exception as error:  # Each decompressor has error types of its own.
        raise UserError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def numbered(records: Iterable[Any], unit: str) -> Records:
    return ((f"{unit} {number}", record) for number, record in enumerate(records, start=1))


def json_records(path: Path, encoding: str, is_header: IsHeader, list_name: str = "") -> Records:
    """Reads JSON and JSON Lines alike. Records may follow each other, or lie in lists, or in one object."""
    values = _json_values(path, read_text(path, encoding, BLOCK))
    match list(islice(values, 2)):
        case [(place, dict(whole))] if place.startswith("line"):
            held = unwrap(path, whole, is_header, list_name)
            yield from numbered(held, "record") if isinstance(held, list) else [(place, held)]
        case first_two:
            yield from chain(first_two, values)


def _json_values(path: Path, blocks: Iterator[str]) -> Records:
    """Parses one value after another. It steps into a list at the top, so only one item is in memory at a time."""
    decoder = json.JSONDecoder()
    text, start, end, line = "", 0, 0, 1  # `start` is on that line, and `end` is as far as the text is parsed
    in_list, items = False, 0
    while True:
        found = NEXT_VALUE.search(text, end)
        following = found.start() if found else len(text)
        line, start = line + text.count("\n", start, following), following
        if found and found[0] == ("]" if in_list else "["):
            in_list, end = not in_list, found.end()
            continue
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            is_cut_off = error.msg.startswith("Unterminated string") or error.pos + LONGEST_JSON_WORD > len(text)
            if is_cut_off and (longer := _extended(f"{path}, line {line}", text[start:], blocks)):
                text, start, end = longer, 0, 0
                continue
            if is_cut_off and in_list:
                raise UserError(f"{path}, line {line} ends before its list does.") from None
            if not found:
                return
            line += text.rstrip().count("\n", start, error.pos)
            near = text[max(start, error.pos - 30) : error.pos + 10]
            raise UserError(f"{path}, line {line} is not JSON ({error.msg.removesuffix(' at')}): {near!r}.") from None
        except (RecursionError, ValueError):
            raise UserError(f"{path}, line {line} is nested too deeply, or holds too long a number.") from None
        items += in_list
        yield f"record {items}" if in_list else f"line {line}", value


def _extended(place: str, unfinished: str, blocks: Iterator[str]) -> str | None:
    """Returns the start of a value with more text after it, or None at the file's end.

    The text doubles, since the value is parsed from its start each time.
    """
    if len(unfinished) > MAX_RECORD:
        advice = "Put the records in a list at the top, or one on each line."
        raise UserError(f"{place} starts a value that {TOO_LARGE}. {advice}")
    wanted = min(len(unfinished), MAX_RECORD - len(unfinished))
    text = unfinished + "".join(islice(blocks, 1 + wanted // BLOCK))
    if len(text) > MAX_CONTAINERS and _containers(text) > MAX_CONTAINERS:
        raise UserError(f"{place} starts JSON with over {MAX_CONTAINERS:,} lists and objects. Split it.")
    return text if len(text) > len(unfinished) else None


def _containers(text: str) -> int:
    """Counts the lists and objects in JSON. Where its brackets are within the limit anyway, it counts those."""
    brackets = text.count("[") + text.count("{")
    if brackets <= MAX_CONTAINERS:
        return brackets
    return brackets - sum(found[0].count("[") + found[0].count("{") for found in JSON_STRING.finditer(text))


def csv_records(path: Path, encoding: str, is_header: IsHeader) -> Records:
    """Yields the rows below the header, except empty ones and the repeated headers of joined files."""
    csv.field_size_limit(MAX_RECORD)
    lines = enumerate(read_text(path, encoding), start=1)
    filled = ((number, line[:MAX_HEADER]) for number, line in lines if line.strip())
    if not (start := list(islice(filled, LINES_ABOVE_HEADER + 1))):
        return
    header_line, names, dialect = _find_header(start, is_header)
    if len(dict(start)[header_line]) == MAX_HEADER:
        raise UserError(
            f"{path}, line {header_line} is longer than the {MAX_HEADER:,} characters that a header may be."
        )
    if not is_header(names):
        yield f"line {header_line}", dict.fromkeys(names, "")  # The caller refuses this, and lists its columns.
    for number, row in _csv_rows(path, encoding, header_line, dialect, len(names)):
        cells = [cell.strip(" \t\ufeff") for cell in row]
        if any(cells) and cells != names:
            if any(names[len(row) :]) or any(cells[len(names) :]):
                advice = f"A field that holds {dialect.delimiter!r} or a line break needs double quotes around it."
                raise UserError(
                    f"{path}, line {number} has {len(row)} field(s), but the header has {len(names)}. {advice}"
                )
            yield f"line {number}", dict(zip(names, row, strict=False))


def _find_header(start: list[tuple[int, str]], is_header: IsHeader) -> Header:
    """Finds the line that has the wanted columns, and is neither a title above a table nor one of a table's rows."""
    lines = [(number, *_best_split(line, is_header)) for number, line in start]
    wanted, other_tables = list[Header](), list[Header]()
    for header, (_, line_below) in zip(lines, [*start[1:], start[-1]], strict=True):
        _, names, dialect = header
        has_rows = len(names) == len(_split(line_below, dialect.delimiter)[0]) > 1
        is_a_row = any(len(names) == len(above) for _, above, _ in other_tables)
        names_below, dialect_below = _best_split(line_below, is_header)
        is_title = is_header(names_below) and _looks_like_header(names_below, dialect_below)
        if is_header(names) and not is_a_row:
            if has_rows and (_looks_like_header(names, dialect) or not is_title):
                return header
            wanted.append(header)
        elif _looks_like_header(names, dialect):
            other_tables.append(header)
    if wanted:
        return wanted[0]
    return other_tables[0] if other_tables else lines[0]


def _looks_like_header(names: list[str], dialect: Any) -> bool:
    has_names = sum(bool(COLUMN_NAME.match(name)) for name in names) >= max(2, len(names) - 1)
    return has_names and not dialect.skipinitialspace  # A title has a space after its comma.


def _best_split(line: str, is_header: IsHeader) -> tuple[list[str], Any]:
    """Splits a line at a delimiter that gives the wanted columns, or else at the first that it holds."""
    splits = [_split(line, delimiter) for delimiter in DELIMITERS]
    splits = [split for split in splits if len(split[0]) > 1] or [_split(line, NO_DELIMITER)]
    return next((split for split in splits if is_header(split[0])), splits[0])


def _split(line: str, delimiter: str) -> tuple[list[str], Any]:
    """Returns the names in a line, and the dialect that reads it with this delimiter."""
    unquoted = re.sub('"[^"]*"', '""', line)
    is_spaced = unquoted.count(delimiter) == unquoted.count(f"{delimiter} ") > 0
    reader = csv.reader([line], delimiter=delimiter, skipinitialspace=is_spaced)
    return [cell.strip().strip('"') for cell in next(reader)], reader.dialect


def _csv_rows(path: Path, encoding: str, header_line: int, dialect: Any, width: int) -> Iterator[tuple[int, list[str]]]:
    """Yields each row below the header, with its line."""
    quoting: Any = csv.QUOTE_MINIMAL
    if dialect.delimiter in ("\t", NO_DELIMITER):  # Such files often have no quoting, and then a quote is text.
        try:
            deque(_bounded_rows(path, encoding, header_line, dialect, quoting), maxlen=0)
        except csv.Error:
            quoting = csv.QUOTE_NONE
    number = header_line + 1
    try:
        for row, last_line in _bounded_rows(path, encoding, header_line, dialect, quoting):
            lines = "\t".join(row).split("\n")
            could_be_rows = all(line.count("\t") == width - 1 and not line.startswith("\t") for line in lines)
            if dialect.delimiter == "\t" and len(lines) > 1 and could_be_rows:
                raise UserError(f"{path}, line {number} has quotes around what may be rows. Save it as JSON Lines.")
            yield number, row
            number = last_line + 1
    except csv.Error:
        problem = f"has a quotation mark that is not closed or doubled, or {TOO_LARGE}"
        raise UserError(f"{path}, line {number} {problem}.") from None


def _bounded_rows(
    path: Path, encoding: str, header_line: int, dialect: Any, quoting: Any
) -> Iterator[tuple[list[str], int]]:
    """Yields each row with its last line. The csv module bounds a field, but not a row, which may have many lines."""
    last_line, characters, delimiters = header_line, 0, 0

    def lines() -> Iterator[str]:
        nonlocal characters, delimiters
        for line in islice(read_text(path, encoding), header_line, None):
            characters += len(line)
            delimiters += line.count(dialect.delimiter)
            if characters > MAX_RECORD:
                raise csv.Error
            if delimiters > MAX_DELIMITERS:
                raise UserError(
                    f"{path}, line {last_line + 1} starts a row with more than the {MAX_DELIMITERS:,} delimiters that "
                    "one may hold, or has a quotation mark that is not closed."
                )
            yield line

    reader = csv.reader(lines(), dialect, quoting=quoting, strict=True)
    for row in reader:
        last_line, characters, delimiters = header_line + reader.line_num, 0, 0
        yield row, last_line
