"""Tells what kind of answer a reference is, and so which judge suits it."""

import re
from decimal import Decimal

from megatron_alive.text.matching import canonical, join_digit_groups
from megatron_alive.text.quantities import with_scales

_FRACTION = re.compile(r"-?\d+/\d+")
_EXPONENT_FORM = re.compile(r"[-+]?\d+(?:\.\d+)?e[-+]?\d{1,3}")
_LETTER = re.compile(r"\(?([A-Za-z])\)?")
_LATEX = re.compile(r"\\[A-Za-z%]|\^")
_WORD = re.compile(r"[^\W\d]{2}")
# Digits with only commas, colons or hyphens between them may be a date or an order, which has no value.
_MATHS = re.compile(r"[=<>+*%√π]|\d ?[a-z]|[a-z] ?[-/]|[(\[]-?\d.*,")
# What a spreadsheet makes of a number: a decimal comma, an accountant's minus, an error.
_SPOILED_NUMBER = re.compile(r"-?\d[\d.]*,\d+|\([\d.,]+\)|[\d.,]+-|#[A-Z/0]+[!?]?|(?i:nan)")


def is_spoiled_number(reference: str) -> bool:
    return not _as_number(reference) and _SPOILED_NUMBER.fullmatch(reference) is not None


def judge_for(reference: str) -> str:
    if re.fullmatch(r"\(?[A-J]\)?", reference):
        return "letter"
    if _as_number(reference):
        return "number"
    is_formula = _LATEX.search(reference) or (not _WORD.search(reference) and _MATHS.search(reference[:200]))
    return "formula" if is_formula else "exact"


def _as_number(reference: str) -> str | None:
    """Returns a number without its separators, leading zeros and exponent, or None if the text is no number."""
    value = canonical(with_scales(join_digit_groups(reference)))
    if isinstance(value, Decimal):
        return format(value, "f")
    if _EXPONENT_FORM.fullmatch(value):
        return format(Decimal(value), "f")
    return value if _FRACTION.fullmatch(value) else None


def as_judged(reference: str, judge: str) -> str:
    """Returns a reference in the form that the judge compares. Raises ValueError if no answer could match it."""
    if judge == "number":
        if number := _as_number(reference):
            return number
    elif judge == "letter":
        if letter := _LETTER.fullmatch(reference):
            return letter[1].upper()
    else:
        return reference
    raise ValueError(f"the answer {reference!r:.60} is no {judge}. Name another column, or choose another judge")
