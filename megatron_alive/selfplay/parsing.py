"""Reads a span, an answer or a review out of a model's output."""

import re
from dataclasses import dataclass

import regex

from megatron_alive.base.errors import PluginError

PATTERN_SECONDS = 10  # for one search of one text
# This uses `re`, because `regex` knows newer digits than `float` does.
_NUMBER = re.compile(r"\d+(?:\.\d*)?|\.\d+")


@dataclass(frozen=True)
class Review:
    critique: str
    score: float | None


def _matches(pattern: str, text: str) -> list[regex.Match[str]]:
    """Returns all matches of a role's pattern. A user's pattern may backtrack without end, so the search is timed."""
    try:
        return list(regex.finditer(pattern, text, timeout=PATTERN_SECONDS))
    except (TimeoutError, MemoryError):
        raise PluginError(
            f"The pattern {pattern!r} could not search a text of {len(text):,} characters in {PATTERN_SECONDS} seconds."
            " Simplify it in prompts.constructor.pattern, prompts.solver.pattern, prompts.reviewer.pattern or"
            " prompts.citation."
            " The usual cause is a repeat within a repeat, such as (a+)+."
        ) from None


def read_last(pattern: str, text: str) -> str | None:
    """Returns what the pattern's last match captures, or None if that is blank or nothing matches."""
    matches = _matches(pattern, text)
    if not matches:
        return None
    return (matches[-1][1] or "").strip() or None


def says_more(pattern: str, text: str, than: str) -> bool:
    """Tells whether the pattern captures words in the text that it does not capture in the other, in any case."""
    own, others = ({(found[1] or "").casefold() for found in _matches(pattern, each)} for each in (text, than))
    return bool(own - others)


def with_last_replaced(pattern: str, text: str, replacement: str) -> str:
    """Returns the text with the replacement for what `read_last` reads."""
    captures = [found for found in _matches(pattern, text) if found[1]]
    if not captures:
        return text
    start, end = captures[-1].span(1)
    return text[:start] + replacement + text[end:]


def read_review(pattern: str, text: str, reviewed: str, cut_off: bool) -> Review:
    """Splits a review into its critique and its score, which is the last one in the text.

    If the `reviewed` query or solution holds the same score, this one may be a quotation. It then counts only if it
    stands alone on the last line of a review that ended by itself.
    """
    matches = _matches(pattern, text)
    if not matches:
        return Review(text.strip(), None)
    last = matches[-1]
    before, after = text[: last.start()], text[last.end() :]
    score = _score(last[1])
    start_of_line = before.rpartition("\n")[2]
    is_verdict = not (cut_off or after.strip() or start_of_line.strip())
    if not is_verdict and any(_score(quoted[1]) == score for quoted in _matches(pattern, reviewed)):
        score = None
    return Review((before + after).strip(), score)


def _score(text: str | None) -> float | None:
    text = (text or "").strip()
    return float(text) if _NUMBER.fullmatch(text) and float(text) <= 1 else None
