"""Reads the options of a multiple-choice question, from one column or from several, and which one an answer names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from megatron_alive.corpus.columns import Record, as_scalar, nested, plain_name, value_at

OPTIONS = ("options", "choices", "answer_choices", "answer_options")
# A column that holds one option, such as A, option_b, opc or choice4.
_ONE_OPTION = re.compile(r"(?P<stem>(?:option|opt?|choice|answer|ans|ending|alternative)[_.]?)?(?P<label>[a-z]|\d\d?)")
_LETTER = re.compile(r"\(?([A-Za-z])[).]?")
_NUMBERINGS = (ascii_lowercase, tuple(map(str, range(26))), tuple(map(str, range(1, 27))))


@dataclass(frozen=True)
class Options:
    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()  # what the record calls them, if it does
    are_numbers: bool = False  # whether they are stored as numbers

    @property
    def letters(self) -> tuple[str, ...]:
        return tuple(ascii_uppercase[: len(self.texts)])

    def below(self, question: str) -> str:
        """Returns the question with the options below it, each after its letter."""
        lines = (f"{letter}. {text}" for letter, text in zip(self.letters, self.texts, strict=True))
        return "\n".join([question, "", *lines])

    def readings(self, answer: Any) -> dict[str, str]:
        """Returns the letter that an answer names under each way of reading it that fits, with the likeliest first."""
        given = as_scalar(answer, "answer").strip()
        is_number = isinstance(answer, int | float)
        counted = given.removesuffix(".0")  # pandas makes floats of whole numbers.
        letter = found[1].upper() if (found := _LETTER.fullmatch(given)) else given
        ways = {
            "letter": (given, self.letters),
            "label": (counted.upper(), self.labels),
            "text": (given, self.texts),
            "index": (counted, tuple(map(str, range(len(self.texts))))),
            "loose letter": (letter, self.letters),
        }
        if is_number and not self.are_numbers:
            ways["text"] = ways.pop("text")
        return {way: self.letters[names.index(name)] for way, (name, names) in ways.items() if name in names}


@lru_cache(maxsize=256)
def option_columns(names: tuple[str, ...]) -> tuple[str, ...]:
    """Returns those of a record's columns that hold options: one with a usual name, or a series such as A, B, C."""
    if usual := [name for name in OPTIONS if name in names]:
        return (usual[0],)
    stems = dict.fromkeys(found["stem"] or "" for name in names if (found := _ONE_OPTION.fullmatch(name)))
    series = [
        tuple(takewhile(names.__contains__, (stem + label for label in labels)))
        for stem in stems
        for labels in _NUMBERINGS
        if stem or labels is ascii_lowercase
    ]
    longest = max(series, key=len, default=())
    return longest if len(longest) > 1 else ()


def read_options(record: Record, columns: Sequence[str]) -> Options | None:
    """Returns the options in these columns, or None if they are empty. Raises ValueError for any other form."""
    if len(columns) == 1:
        labels, values = _labelled(value_at(record, columns[0]), columns[0])
    else:
        values = [value_at(record, column) for column in columns]
        labels = [found["label"] if (found := _ONE_OPTION.fullmatch(plain_name(name))) else name for name in columns]
    texts = [as_scalar(value, columns[0]).strip() for value in values]
    while labels and texts and not texts[-1]:  # This question has fewer options than the table has columns.
        texts.pop()
    if len(texts) > len(ascii_uppercase):
        raise ValueError(f"{columns[0]!r} holds {len(texts)} options, and not a list of 1 to 26 options")
    own_labels = tuple(str(label).upper() for label in labels[: len(texts)])
    return Options(tuple(texts), own_labels, isinstance(values[0], int | float)) if texts else None


def _labelled(stored: Any, column: str) -> tuple[list[Any], list[Any]]:
    """Returns the labels, if there are any, and the options that one column holds."""
    value = nested(stored)
    if isinstance(value, str) and re.fullmatch(r"\[[-\d.\s]++\]", value):  # as NumPy prints numbers
        value = value[1:-1].split()
    if value is None or value != value:  # pandas writes a missing value as NaN.
        return [], []
    if isinstance(value, dict) and all(isinstance(value.get(key), list) for key in ("label", "text")):  # ARC's form
        return value["label"], value["text"]
    if isinstance(value, dict) and all(_ONE_OPTION.fullmatch(f"option{key}".lower()) for key in value):
        return list(value), list(value.values())
    if isinstance(value, list) and all(isinstance(item, dict) and {"label", "text"} <= item.keys() for item in value):
        return [item["label"] for item in value], [item["text"] for item in value]
    if isinstance(value, list) and not any(isinstance(item, dict | list | tuple) for item in value):
        return [], value
    raise ValueError(f"{column!r} holds {stored!r:.60}, and not a list of 1 to 26 options")
