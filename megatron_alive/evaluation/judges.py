"""The judges: how each finds the answer in an output and compares it with a reference, and which suits a reference."""

import hashlib
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from megatron_alive.base.errors import PluginError
from megatron_alive.base.plugins import call_plugin, check_signature, load_plugin
from megatron_alive.config.schema import JUDGE
from megatron_alive.evaluation import answers, letters, numbers
from megatron_alive.evaluation.eval_set import Reader
from megatron_alive.selfplay.parsing import read_last
from megatron_alive.text.boxes import plain
from megatron_alive.text.formulas import same_formula
from megatron_alive.text.matching import canonical, exact_match, join_digit_groups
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


@dataclass(frozen=True)
class Judge:
    read: Reader
    matches: Callable[[str, str], Any]  # takes an answer and a reference; a user's judge is a coroutine function
    wanted: str = "your final answer"  # what the usual prompt asks to be put into the box


def _or_whole_output(read: Reader) -> Reader:
    """Makes a reader take all of a finished output that states no answer, since a prompt may ask for no more."""

    def read_or_whole(output: str, cut_off: bool) -> str | None:
        answer = read(output, cut_off)
        if answer is None and not cut_off:
            return output.strip() or None
        return answer

    return read_or_whole


def _same_text(answer: str, reference: str) -> bool:
    return exact_match(answer, reference) or exact_match(plain(answer), reference)


# As the built-in benchmarks judge, whose prompts always ask for a box.
FORMULA = Judge(answers.final_answer, same_formula)
LETTER = Judge(letters.final_letter, letters.same_letter, "only the letter of the right option")
JUDGES = {
    "exact": Judge(_or_whole_output(answers.final_answer), _same_text),
    "number": Judge(numbers.final_number, same_formula),
    "letter": replace(LETTER, read=_or_whole_output(LETTER.read)),
    "formula": replace(FORMULA, read=_or_whole_output(FORMULA.read)),
}


def is_spoiled_number(reference: str) -> bool:
    return not _as_number(reference) and _SPOILED_NUMBER.fullmatch(reference) is not None


def judge_for(reference: str) -> str:
    """Returns the name of the judge that suits this kind of answer."""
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


class _Answer(str):
    """Is the answer as `exact` reads it, and keeps the output for a judge that reads in another way."""

    output: str
    cut_off: bool


def _read_for_any_judge(output: str, cut_off: bool) -> str | None:
    if (found := JUDGES["exact"].read(output, cut_off)) is None:
        return None
    answer = _Answer(found)
    answer.output, answer.cut_off = output, cut_off
    return answer


def _matches_by_kind(answer: str, reference: str) -> bool:
    judge = JUDGES[judge_for(reference)]
    own = judge.read(answer.output, answer.cut_off) if isinstance(answer, _Answer) else answer
    return own is not None and judge.matches(own, reference)


# For references of several kinds. Each gets the verdict that it would get in a file of its own kind.
MIXED = Judge(_read_for_any_judge, _matches_by_kind)


def load_judge(name: str) -> Judge:
    """Returns a judge by its name, or one that calls the user's FILE:FUNCTION."""
    if name in JUDGES:
        return JUDGES[name]
    check_signature(name, JUDGE.arguments)
    function = load_plugin(name)

    async def matches(answer: str, reference: str) -> bool:
        given = f"the answer {answer!r:.200} and the target {reference!r:.200}"
        verdict = await call_plugin(f"The judge {name}", function, answer, reference)
        if not isinstance(verdict, bool | np.bool_):  # A score of -1.0, or the text "no", would count as right.
            raise PluginError(f"The judge {name} must return True or False, but returned {verdict!r:.80} for {given}.")
        return bool(verdict)

    return Judge(_or_whole_output(answers.final_answer), matches)


def with_pattern(judge: Judge, pattern: str) -> Judge:
    """Returns the judge, reading the answer from the last match of a regular expression."""
    return replace(judge, read=lambda output, _cut_off: read_last(pattern, output))


def judge_identity(name: str) -> str:
    """Returns what stored verdicts depend on. A user's function is known by its file's content, wherever that lies."""
    if ":" not in name:
        return name
    with suppress(TypeError, OSError):  # It has no source file.
        source = Path(inspect.getfile(inspect.unwrap(load_plugin(name)))).read_bytes()
        return f"{name.rpartition(':')[2]} (file {hashlib.sha256(source).hexdigest()[:12]})"
    return name
