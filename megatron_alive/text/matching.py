"""Exact match (Eq. 7): which differences between an answer and its target do not count."""

import re
import unicodedata
from decimal import Decimal

import regex

MATH_DELIMITERS = (("\\(", "\\)"), ("\\[", "\\]"), ("\\boxed{", "}"))
QUOTES = "\"'`“”„‘’‚«»‹›「」『』$"
SENTENCE_PUNCTUATION = ".,;:!?。、¿¡।؟،"
_WRAPPING = frozenset(" " + QUOTES + SENTENCE_PUNCTUATION)
# This uses `re`, because `regex` knows newer digits than Decimal does.
NUMBER = re.compile(r"[-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)")
# A space beside a bracket, a separator or an operator is a matter of style, as in (2, 4) or x + 1.
_SIGN = r"[()\[\]{},;:=<>+*/^×÷-]"
OPTIONAL_SPACE = re.compile(rf" (?:(?={_SIGN})|(?<={_SIGN} ))")
# Python sorts a run of combining marks in quadratic time. Unicode's stream-safe format breaks a run after 30.
_MANY_MARKS = regex.compile(r"[\p{M}\uff9e\uff9f]{30}")
_GRAPHEME_JOINER = "\u034f"
DOTLESS_I = "ı"
_I_WITH_EXTRA_DOT = "i\u0307"  # what `casefold` makes of İ
_GAP = r"(?: ?\\[,;:! ] ?|[ ~\u00a0\u2009\u202f])"
_SPACED_DIGITS = regex.compile(
    rf"(?<![\d.^_]|frac ?)\d{{1,3}}(?:{_GAP}\d{{3}}(?!\d))++"  # 7\,250
    rf"|\.(?:\d{{3}}{_GAP}(?=\d))++"  # 0.000\,25
)


def fold(text: str, case_sensitive: bool, turkish: bool = False) -> str:
    """Normalises Unicode compatibility forms, and letter case unless `case_sensitive`. White space stays as it is.

    İ always becomes i. I becomes i too, or the dotless ı if `turkish`.
    """
    if not text.isascii():
        text = _MANY_MARKS.sub(rf"\g<0>{_GRAPHEME_JOINER}", text)
        text = unicodedata.normalize("NFKC", text).replace("−", "-")
    if case_sensitive:
        return text
    if turkish:
        text = text.replace("I", DOTLESS_I)
    return unicodedata.normalize("NFKC", text.casefold().replace(_I_WITH_EXTRA_DOT, "i"))


def unwrap(text: str) -> str:
    """Strips the quotes, math delimiters and sentence punctuation around a text.

    It spares the point of .5 and the mark of 5!, as neither is 5.
    """
    start, end = 0, len(text)
    while start < end:
        first, last = text[start], text[end - 1]
        is_decimal_point = first == "." and text[start + 1 : start + 2].isdecimal()
        is_factorial = last == "!" and text[end - 2 : end - 1].isdecimal()
        if first in _WRAPPING and not is_decimal_point:
            start += 1
        elif last in _WRAPPING and not is_factorial:
            end -= 1
        else:
            for left, right in MATH_DELIMITERS:
                if text.startswith(left, start, end) and text.endswith(right, start, end):
                    start += len(left)
                    end -= len(right)
                    break
            else:
                break
    return text[start:end]


def canonical(text: str, case_sensitive: bool = False, turkish: bool = False) -> str | Decimal:
    """Returns the form in which texts are compared. Nothing is evaluated, so no answer can take long."""
    bare = unwrap(" ".join(fold(text, case_sensitive, turkish).split()))
    if NUMBER.fullmatch(bare):
        return Decimal(bare.replace(",", ""))
    return OPTIONAL_SPACE.sub("", bare)


def exact_match(answer: str, target: str, case_sensitive: bool = False) -> bool:
    """Returns whether both have the same canonical form. One that is empty matches nothing.

    The language is unknown, so I may be the capital of i or of ı. Those two remain different letters.
    """
    wanted = canonical(target, case_sensitive)
    if wanted == "":
        return False
    if canonical(answer, case_sensitive) == wanted:
        return True
    if DOTLESS_I in answer or DOTLESS_I in target:
        return canonical(answer, case_sensitive, turkish=True) == canonical(target, case_sensitive, turkish=True)
    return False


def join_digit_groups(text: str) -> str:
    """Removes the spaces that group a number's digits in threes."""
    return _SPACED_DIGITS.sub(lambda digits: regex.sub(_GAP, "", digits[0]), text)
