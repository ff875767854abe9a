"""Reads which option of a multiple-choice question an output chooses."""

from itertools import chain

import regex

from megatron_alive.evaluation.answers import stated
from megatron_alive.text.boxes import boxed, plain

_OPTION = r"(?i:(?:the )?(?:option|choice|letter)s? )"
_OPENING = r"""["'`*_(\[{]{0,3} ?"""
_CLOSING = r"""["'`*_)\]}]"""
# An option's letter, but not the first word of "A ball" or "E = mc^2".
_LETTER = regex.compile(
    rf"{_OPTION}\(?(?P<letter>[A-Z])\b\)?"
    rf"|{_OPTION}?{_OPENING}(?:"
    rf"(?P<letter>[A-Z]|[a-j])(?: ?{_CLOSING}{{1,3}}(?!\w)|[.!]?$)"
    r"|(?P<letter>[A-Z])(?=[).:,;]| ?[(—✅✓]| [-–] | (?:as|which|with|given|and|or|i\.e)\b| ?[/&] ?\(?[A-Z]\b)"
    r")"
)
_JOINER = r"(?:[,;/&+]|\b(?:and|or|as well as)\b)(?:[ ,/]|and\b|or\b|also\b|maybe\b|possibly\b|perhaps\b){0,8}+"
_NOT_RULED_OUT = r"(?!\)? (?:is|are) (?:not|wrong|incorrect|false)\b)"
# A second letter straight after the first, as in "A, B" or "(A) or (B)". "I think" and "A metal" are no letters,
# and the "(a)" of "(D) (a) 5 kg, (b) 2 m" begins the option's text.
_NEXT_LETTER = regex.compile(
    rf"\.? *+(?:{_JOINER}{_OPTION}?{_OPENING}|(?<=\) *)\((?=[A-Z][),])|(?<=[a-j]\) *)\()"
    rf"(?:[B-HJ-Z]|[AI](?! (?!and\b|or\b)\p{{Ll}})|(?<=\()[a-j](?=\)))(?!\w|'\w| ?=|-\w){_NOT_RULED_OUT}"
)
# A second letter after the first option's text, as in "(A) tin and (B) zinc".
_LABEL = regex.compile(r"(?<!\S)\(?(?P<letter>[A-Z])(?:\)|[.:] (?!\p{Ll}+\.))")
# Brackets within an option's text, as in "P(X, Y)", but not "(B)" or "(or B)".
_BRACKETED_TEXT = regex.compile(r"\((?!(?:or|and)\b)[^()]{2,}+\)")
_JOINED_TO_TEXT = regex.compile(rf"(?<=(?:[,;/&]|\b(?:and|or))(?: (?:option|choice))? )\(?[A-Z]{_NOT_RULED_OUT}")
_RETRACTION = regex.compile(r"(?i)(?:not|none|neither)\b")
# What lies between two boxes that are one list.
_BETWEEN_BOXES = regex.compile(rf"\}}[ $]*+(?:\\\) *+)?(?:\\text\{{ *+)?{_JOINER}\}}?[ $]*+(?:\\\( *+)?\\boxed\{{")


def final_letter(output: str, _cut_off: bool = False) -> str | None:
    """Returns the last box that names an option, or else the last such statement, or else any last answer.

    A box that holds the result of a calculation thus gives way to the letter that is stated after it.
    """
    output = _BETWEEN_BOXES.sub(", ", output)
    last = None
    for answer in chain(boxed(output), stated(output)):
        if _LETTER.match(_bare(answer)) or _RETRACTION.match(_bare(answer)):
            return answer
        last = last or answer
    return last


def same_letter(answer: str, reference: str) -> bool:
    """Tells whether the answer chooses the reference's option and no other."""
    text = _bare(answer)
    found = _LETTER.match(text)
    if found is None or found["letter"].upper() != reference:
        return False
    if _NEXT_LETTER.match(text, found.end()):
        return False
    text = text[: found.end()] + _BRACKETED_TEXT.sub("()", text[found.end() :])
    label = _LABEL.search(text, found.end())
    return label is None or label["letter"] == reference or not _JOINED_TO_TEXT.match(text, label.start())


def _bare(answer: str) -> str:
    text = regex.sub(r"\\q?quad\b|~", " ", plain(answer))
    return " ".join(regex.sub(r"\\(?:left|right)\b", "", text).split())
