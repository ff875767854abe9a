"""The syntax of templates: finding, checking and filling their fields."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

# For each template, the fields that it must use and those that it may.
FIELDS = {
    "constructor": (("document",), ()),
    "solver": (("query",), ("mask", "lead_in")),
    "reviewer": (("target",), ("query", "mask", "lead_in", "solution", "answer")),
    "fcp": (("query", "critique"), ("mask", "lead_in")),
}
# The same for the hints that may follow the solver's template.
HINTS = {
    "solution_hint": (("solution",), ()),
    "critique_hint": (("critique",), ()),
    "retry_hint": (("critique",), ("solution", "query", "mask", "lead_in")),
}
# Group 1 is an escaped {{name}}, and group 2 a {field}. Other braces, as in \boxed{} or JSON, need no escape.
_FIELD = re.compile(r"\{\{([A-Za-z_]\w*)\}\}|\{([A-Za-z_]\w*)\}")

# The same in a template that makes a document from columns, whose names may hold spaces, dots and hyphens.
COLUMN_FIELD = re.compile(r"\{\{(\w[\w .-]*)\}\}|\{(\w[\w .-]*)\}")


class Piece(NamedTuple):
    """Holds one stretch of a template: either its own words, or a field."""

    text: str
    field: str | None = None  # None for the template's own words, the only ones that may spell a control token


def parse(template: str) -> list[Piece]:
    """Splits a template into its own words and its fields, whose text is empty until they are filled."""
    pieces = []
    position = 0
    for found in _FIELD.finditer(template):
        escaped, field = found.groups()
        pieces.append(Piece(template[position : found.start()]))
        if escaped:
            pieces.append(Piece("{" + escaped + "}"))
        else:
            pieces.append(Piece("", field))
        position = found.end()
    return [*pieces, Piece(template[position:])]


def fill(pieces: Sequence[Piece], values: Mapping[str, str]) -> list[Piece]:
    return [Piece(values[piece.field], piece.field) if piece.field else piece for piece in pieces]


def template_problems(key: str, template: str, required: Sequence[str], optional: Sequence[str]) -> Iterator[str]:
    """Yields a message for each field that is unknown, or required but absent. `key` names the setting."""
    used = {piece.field for piece in parse(template) if piece.field}
    for name in sorted(used - {*required, *optional}):
        known = ", ".join(f"{{{field}}}" for field in (*required, *optional))
        yield f"{key} uses {{{name}}}, but its fields are {known}. Write {{{{{name}}}}} to keep the braces as text."
    for name in sorted(set(required) - used):
        yield f"{key} must use {{{name}}}."


def as_message(template: str, values: Mapping[str, str], guarded: bool = True) -> str:
    """Fills a template, and returns it as one string.

    An external API would read <|im_end|> in a field as a control token. `guarded` prevents that with a zero-width space
    after the bracket.
    """
    texts = []
    for piece in fill(parse(template), values):
        if guarded and piece.field:
            texts.append(re.sub("<(?=[|｜])", "<\u200b", piece.text))
        else:
            texts.append(piece.text)
    return "".join(texts)


def after_or_instead(template: str, hint: str) -> str:
    """Returns a template with a hint after it. A hint that places the query itself is the whole template."""
    return hint if any(piece.field == "query" for piece in parse(hint)) else template + hint
