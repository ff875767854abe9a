"""Finds the answer that a model's output gives, and judges an answer in words."""

from collections.abc import Iterator
from itertools import chain

import regex

from megatron_alive.text.boxes import boxed, plain
from megatron_alive.text.matching import canonical

_ADVERB = (
    r",? (?:therefore|thus|hence|then|indeed|clearly|obviously|certainly|definitely|actually|simply"
    r"|probably|(?:most )?likely)\b,?(?=[ :])"
)
# A marker announces an answer in one of four ways.
_IN_A_SENTENCE = (
    r"(?<!th(?:is|at) )"  # but not "this answer is"
    rf"(?:answer|(?:correct|right|best) (?:option|choice))(?:{_ADVERB})? is\b(?:{_ADVERB}){{0,2}}+"
    r"(?! (?:correct|right|wrong)\b)"  # and not "the answer is correct"
)
_WORK_TO_DO = r"\b(?:to|let's|let me|let us) (?:double-)?(?:check|verify|find|calculate|compute|determine) \w{2,4} "
_AS_A_LABEL = (
    r"(?<![a-z])(?P<label>(?:final |correct )?answer|(?:final|correct) (?:option|choice))"
    r"""[ *_"}]*+[:：]"""
    # These look back from the colon, to pass over "a wrong answer:" and "let me check the answer:".
    rf"(?<!(?:\b(?:wrong|incorrect) |{_WORK_TO_DO}(?:final )?)answer:)"
)
_AS_A_HEADING = r"^[ *#]*+choice[ *]*+:"
_AS_IN_GSM8K = r"^####(?= *+[-$]?\d)"
_MARKER = regex.compile(rf"(?im){_IN_A_SENTENCE}|{_AS_A_LABEL}|{_AS_A_HEADING}|{_AS_IN_GSM8K}")
# What follows a marker. Each branch has one group.
_STATED = regex.compile(
    r"(?:[\s*:：}]|_+(?=\s)|\\q?quad\b)*+"
    r"(?:\\\[((?s:.+?))\\\]"  # a formula in \[ \]
    r"|\$\$((?s:.+?))\$\$"  # a formula in $$ $$
    r"|(.+))"  # or else the rest of the line
)
_AFTER_A_WORD = regex.compile(r"(?<=\p{L} \*{0,2})")
# Two ways in which a solution's steps begin: "She has 3 boxes", and "3 * 8 = 24" or "3 boxes are full".
_STEP_IN_WORDS = regex.compile(r"[-*#• ]*+(?!(?i:option|choice|letter) )(?:\p{L}[\p{L}']++|[AI](?= \p{Ll}))[,:*]*+ ")
_STEP_IN_NUMBERS = regex.compile(r"[-*$(\\\s]*+\d(?s:.*?)(?:=|[ *]\p{L}++ \w)")
_DIGIT = regex.compile(r"\d")
# A reason, or a new sentence after a number or a formula. The point of "Dr. Who" ends nothing.
_AFTERTHOUGHT = regex.compile(r",? (?:because|since)\b.*|(?<=[\d$)}*])\.\** \p{Lu}[\p{Ll} '].*")
_SECOND_INDEX = regex.compile(r"\)?\s*+(?:[,/&]|\b(?:or|and)\b)\s*+(?:(?:or|and) )?\(?\d")


def final_answer(output: str, _cut_off: bool = False) -> str | None:
    """Returns what the last box holds, or else what the last statement of an answer says."""
    return next(chain(boxed(output), stated(output)), None)


def stated(output: str) -> Iterator[str]:
    """Yields what each statement of an answer says, starting from the end. One reaches no further than the next."""
    end = len(output)
    for marker in reversed(list(_MARKER.finditer(output))):
        statement = _STATED.match(output, marker.end(), end)
        if statement and not _is_preamble(marker, statement, end):
            in_brackets, in_dollars, rest_of_line = statement.groups()
            text = _without_stray_closers(_AFTERTHOUGHT.sub("", in_brackets or in_dollars or rest_of_line))
            if answer := text.strip().strip("*").removesuffix(".").strip(" *"):
                yield answer
        end = marker.start()


def _is_preamble(marker: regex.Match[str], statement: regex.Match[str], end: int) -> bool:
    """Tells whether a label that ends a phrase, such as "Here is the answer:", leads to steps instead of a result."""
    output = marker.string
    if not marker["label"] or not _AFTER_A_WORD.match(output, marker.start()):
        return False
    text = "".join(statement.groups(""))
    if _STEP_IN_WORDS.match(text):
        return _DIGIT.search(output, marker.end(), end) is not None
    return bool(_STEP_IN_NUMBERS.match(text) and _DIGIT.search(output, statement.end(), end))


def _without_stray_closers(text: str) -> str:
    """Cuts off the end of a formula that the marker stood in."""
    for opening, closing in (("\\[", "\\]"), ("\\(", "\\)"), ("{", "}")):
        if text.count(closing) > text.count(opening):
            text = text.rpartition(closing)[0]
    without_dollars = text.rstrip("$. ")
    return without_dollars if "$" in text and "$" not in without_dollars else text


def same_index(answer: str, reference: str) -> bool:
    """Compares the first whole number in the answer with the reference. A list of numbers is wrong."""
    found = regex.search(r"\d+", answer)
    return found is not None and found[0] == reference and not _SECOND_INDEX.match(answer, found.end())


def same_words(answer: str, reference: str) -> bool:
    """Compares as exact match does, but ignores surrounding brackets and apostrophes."""

    def bare(text: str) -> object:
        text = regex.sub(r"(?s)^[(\[<](.*)[)\]>]$", r"\1", plain(text).removesuffix("."))
        # A list such as 150,100 must not be read as one number.
        return canonical(text.replace(",", ";").replace("'", ""))

    return bare(answer) == bare(reference)


def same_attribute(answer: str, reference: str) -> bool:
    """Compares as `same_words` does, and also accepts the attribute as a question, such as "Is Alice brave?"."""
    return same_words(regex.sub(r"(?i)^(?:question: *)?is alice ", "", plain(answer)), reference)
