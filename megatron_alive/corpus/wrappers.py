"""Tells whether a file's only JSON object is a record, or a wrapper around its records."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from megatron_alive.base.errors import UserError
from megatron_alive.corpus.chats import is_chat
from megatron_alive.corpus.chunking import is_scrap
from megatron_alive.corpus.files import suffix

# Under these names, a list of objects is a file's records, and prose under the names below only describes them.
RECORD_LISTS = ("data", "records", "rows", "items", "results", "documents", "examples", "articles", "train", "test")
ABOUT_RECORDS = (
    "description", "license", "citation", "info", "meta", "metadata", "name", "note", "schema", "source", "title",
)  # fmt: skip
# A list that has one of these names, or whose objects have one as a key, holds the turns of one conversation.
CHAT_NAMES = {"messages", "conversation", "conversations", "dialogue", "turns", "role", "speaker"}

IsHeader = Callable[[Iterable[str]], bool]  # whether these names include the columns that are wanted


def unwrap(path: Path, whole: dict[str, Any], is_header: IsHeader, list_name: str) -> Any:
    """Returns the list of records that the object holds, or the object if it is a record itself."""
    if list_name:
        if not isinstance(whole.get(list_name), list):
            raise UserError(f"data.records is {list_name!r}, but {path} has no such list. It has: {', '.join(whole)}.")
        return whole[list_name]
    values = list(whole.values())
    tables = [name for name, value in whole.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    is_line = suffix(path) in (".jsonl", ".ndjson")  # A line is a record, even if it is the only one.
    if len(tables) == 1 and _is_wrapper(path, whole, tables[0], is_header, is_line):
        return whole[tables[0]]
    if is_line:
        return whole
    if is_header(whole):
        needs_a_chat = not is_header(name for name, value in whole.items() if not is_chat(value))
        return whole if needs_a_chat or is_header(_paths(whole)) else _from_columns(whole)
    if len(tables) == 1:
        return whole
    columns, rows = whole.get("columns"), whole.get("data")
    if isinstance(columns, list) and isinstance(rows, list):  # pandas' split layout
        return [dict(zip(map(str, columns), row, strict=False)) if isinstance(row, list) else row for row in rows]
    if values and all(isinstance(value, dict) for value in values):  # by their ids
        return values
    return values[0] if len(values) == 1 and isinstance(values[0], list) else whole


def _is_wrapper(path: Path, whole: dict[str, Any], table: str, is_header: IsHeader, is_line: bool) -> bool:
    """Tells whether the object is there only for its one list of objects. Raises if it can be read either way."""
    is_usual, first = table in RECORD_LISTS, whole[table][0]
    if is_header(whole):
        if is_usual and not is_line and is_header(first):
            raise UserError(
                f"{path} may be one record, or those in {table!r}. Put it in a list, or set data.records={table}."
            )
        return False
    if is_line and not is_usual:
        return False
    beside = [value for name, value in whole.items() if name != table and not (is_usual and name in ABOUT_RECORDS)]
    has_turns = not is_usual and not CHAT_NAMES.isdisjoint([table, *first])
    if not (has_turns or _has_prose(beside)):
        return True
    if is_header(first):
        raise UserError(
            f"{path} may be one record, whose columns are: {', '.join(whole)}. Name the one with its text in "
            f"data.column, or set data.records={table} to read that list's items as the records."
        )
    return False


def _has_prose(values: list[Any]) -> bool:
    """Searches at any depth, and uses the list up."""
    while values:
        value = values.pop()
        if isinstance(value, str) and not is_scrap(value):
            return True
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
    return False


def _paths(whole: dict[str, Any]) -> Iterator[str]:
    """Yields paths one level into the object. If the settings name these, it is a record with nested columns."""
    for name, value in whole.items():
        if isinstance(value, dict | list):
            steps = value if isinstance(value, dict) else range(-1, len(value))
            yield from (f"{name}.{step}" for step in islice(steps, 1000))


def _from_columns(whole: dict[str, Any]) -> Any:
    """Returns the rows if every value is a column of the same rows, and otherwise the object."""
    columns = list(whole.values())
    if all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return [dict(zip(whole, row, strict=True)) for row in zip(*columns, strict=True)]
    if all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):  # pandas' default
        return [{name: column[row] for name, column in whole.items()} for row in columns[0]]
    return whole
