"""Reads the number that an output gives as its answer."""

from itertools import chain

import regex

from megatron_alive.evaluation.answers import stated
from megatron_alive.text.boxes import boxed, plain
from megatron_alive.text.matching import join_digit_groups
from megatron_alive.text.quantities import with_scales

_NUMBER = regex.compile(r"(?<![\w.])-?\d++(?:,\d{3})*(?:\.\d+)?(?:/\d+)?")  # such as -1,000.5 or 3/4
_UNIT_EXPONENT = regex.compile(r"(?<=\p{L} ?)\^(?:\{-?\d\}|-?\d)")
# A word, but no LaTeX command and no x that means "times".
_WORD = regex.compile(r"(?<![\\\p{L}])\p{L}{2}|(?<= )(?!x\b)\p{L}")
# Where a remark on a number begins: a clause, or brackets that no operator leads to.
_REMARK = regex.compile(r"[,;.!] (?=\p{L})| [—–] | (?:as|so|which|where|when|if)\b|(?<![-+*/×÷=]|\bx|\\[a-z]+) \(")
# A number, then a remark that opens with another, as in "54, 3 more than before". "54, 57 eggs" is a list.
_BEFORE_NUMERIC_REMARK = regex.compile(
    rf"\s*+({_NUMBER.pattern})%?[,;] {_NUMBER.pattern}%? (?!(?:or|and|are)\b)(?:more|less|fewer|\p{{L}}++ \p{{L}})"
)
_ALTERNATIVE = regex.compile(r"\bor (?:\p{L}++ ){0,2}-?\d|\d and -?\d++(?![/\d])")
# A number that says when or for how many, as in "she sells 54 pens in 3 days".
_CIRCUMSTANCE = regex.compile(r"(?i)\b(?:in|over|for|after|per|within|during|every|across) (?:the |all )?\d[\d,.]*+")

_GROUP_SIZE = regex.compile(r"(?<=\d \p{L}+s) of \d++(?= \p{L})")  # the 6 of "12 boxes of 6 eggs"


def final_number(output: str, cut_off: bool) -> str | None:
    """Returns the number or formula in the last box that has one, or else in the last statement of an answer.

    Of a finished output that states no answer, it returns the last number.
    """
    last = None
    for answer in chain(boxed(output), stated(output)):
        if regex.search(r"\d", answer):
            return _number_in(answer)
        last = last or answer
    if last or cut_off:
        return last
    return _last_number(with_scales(_bare(output)))


def _number_in(answer: str) -> str:
    """Returns the number that an answer states, without its unit, the calculation before it or the remarks after it."""
    text = with_scales(_bare(join_digit_groups(answer)))
    first_digit = regex.search(r"\d", text)
    if first_digit is None:
        return answer
    remark = _REMARK.search(text, first_digit.end())
    clause = text[: remark.start()] if remark else text
    if _ALTERNATIVE.search(clause):
        return answer
    result = clause.rpartition("=")[2]
    if leading := _BEFORE_NUMERIC_REMARK.match(result):
        return leading[1]
    word = _WORD.search(result)
    value = (result[: word.start()] if word else result).strip().rstrip(" -/,.%")
    if _NUMBER.fullmatch(value.strip("()")):
        return value.strip("()")
    if regex.search(r"\d", value):  # It is a formula, which the judge reads.
        return value if word or remark else answer
    # The answer is a sentence.
    for part in (_without_side_numbers(result), _without_side_numbers(text), text):
        if number := _last_number(part):
            return number
    return answer


def _without_side_numbers(sentence: str) -> str:
    return _GROUP_SIZE.sub("", _CIRCUMSTANCE.sub("", sentence))


def _bare(text: str) -> str:
    return _UNIT_EXPONENT.sub("", plain(text))


def _last_number(text: str) -> str | None:
    numbers = _NUMBER.findall(text)
    return numbers[-1] if numbers else None
