"""Compares two formulas with math-verify, and corrects it where it takes different values for the same.

This can take without end, so only the process that `formulas.py` starts imports it.
"""

import logging
import resource
import unicodedata
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import regex
from math_verify import ExprExtractionConfig, LatexExtractionConfig, grader, parse, verify
from sympy import Expr, Float, MatrixExpr, UnevaluatedExpr, nsimplify  # type: ignore[import-untyped]
from sympy.core.evalf import PrecisionExhausted  # type: ignore[import-untyped]

from megatron_alive.base.child import set_limit
from megatron_alive.text.matching import join_digit_groups
from megatron_alive.text.quantities import may_end_in_a_unit, with_scales, words_disagree

MEMORY_BYTES = 2**31
DECIMAL_TOLERANCE = 1e-4  # how far a rounded decimal may lie from the exact value, as a share of it
_BASE_NAMES = "two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_BASE_BY_NAME = {name: str(base) for base, name in enumerate(_BASE_NAMES.split(), start=2)}
# The base of a numeral, as in 31_7, (31)_{7}, 31_{\text{seven}}, 31₇ or 31 (base 7).
_BASE = regex.compile(r"(?:(?<=\d[A-F]*[)}]? ?)(?:_|(?=[₀-₉]))|\bbase[ -])(?:[ {}(]|\\[a-z]+)*+([0-9]+|[₀-₉]+|[a-z]+)")
_agree_to_fixed_places = grader.sympy_numeric_eq


def prepare() -> None:
    logging.disable(logging.CRITICAL)
    equivalent("\\frac12", "0.5")  # The parser builds its tables now, outside the time limit of a verdict.
    set_limit(resource.RLIMIT_DATA, MEMORY_BYTES)


def equivalent(answer: str, reference: str) -> bool:
    """Tells whether the answer has the reference's value. A numeral may leave out its base, but not name another."""
    # math-verify drops a numeral's base.
    given_bases, wanted_bases = _bases(answer), _bases(reference)
    if given_bases and wanted_bases and given_bases != wanted_bases:
        return False
    # It also reads 7\,250 as 7 + 250.
    answer, reference = with_scales(join_digit_groups(answer)), with_scales(join_digit_groups(reference))
    if words_disagree(answer, reference):
        return False
    # An answer that was stated in a sentence brings its own delimiters.
    is_bare = not (answer.count("$") - answer.count("\\$") >= 2 or "\\(" in answer)
    given = _parsed(f"\\boxed{{{answer.lstrip('$')}}}" if is_bare else answer, may_end_in_a_unit(answer))
    wanted = _parsed(f"\\boxed{{{reference}}}", may_end_in_a_unit(reference))
    # Replacing its comparison of two values also reaches those within tuples, sets, matrices and equations.
    with patch.object(grader, "sympy_numeric_eq", _same_value):
        return bool(verify(wanted, given, timeout_seconds=None))


def _parsed(text: str, drops_unit: bool) -> Any:
    """Parses a text. Left to itself, math-verify would take the t of 5t for a unit."""
    normalization = replace(LatexExtractionConfig().normalization_config, units=drops_unit)
    targets = [LatexExtractionConfig(normalization_config=normalization), ExprExtractionConfig()]
    return parse(text, targets, parsing_timeout=None)


def _bases(formula: str) -> set[str]:
    bases = (unicodedata.normalize("NFKC", base) for base in _BASE.findall(formula))
    return {_BASE_BY_NAME.get(base, base) for base in bases}


def _same_value(first: Any, second: Any, float_rounding: int, numeric_precision: int) -> bool:
    """Narrows math-verify's comparison, which keeps a fixed number of places and so finds all tiny values equal."""
    if not _agree_to_fixed_places(first, second, float_rounding, numeric_precision):
        return False
    if not all(isinstance(value, Expr) and not isinstance(value, MatrixExpr) for value in (first, second)):
        return True  # The elements have been through this function.
    has_decimals = first.has(Float) or second.has(Float)
    if not has_decimals and (first.has(UnevaluatedExpr) or second.has(UnevaluatedExpr)):
        return True  # A whole percentage, which it compares exactly, with or without the sign.
    first, second = first.doit(), second.doit()
    if has_decimals and first.is_number and second.is_number:
        return bool(abs((first - second).evalf()) <= DECIMAL_TOLERANCE * abs(first.evalf()))
    if has_decimals:
        first, second = nsimplify(first, rational=True), nsimplify(second, rational=True)
    try:
        return bool((first - second).evalf(strict=True) == 0)
    except PrecisionExhausted:  # No digit of the difference could be found, as happens when it is 0.
        return True
