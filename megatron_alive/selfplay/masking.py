"""Hides a span in its document (Eq. 1), or says why the span makes no task."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from enum import StrEnum
from functools import cached_property, partial
from itertools import chain, count
from statistics import fmean
from typing import Any

import regex

from megatron_alive.corpus.document import last_mention
from megatron_alive.text.matching import DOTLESS_I, NUMBER, OPTIONAL_SPACE, canonical, exact_match, fold
from megatron_alive.text.search import Normalised, Span
from megatron_alive.text.words import UNSPACED, Boundaries

LEAD_IN_WORDS = 5
_UNGROUPED_NUMBER = re.compile(r"[-+]?\d+(?:\.\d+)?")
# A letter, a digit or a symbol.
_MEANINGFUL = regex.compile(r"[\p{L}\p{N}\p{S}]")
# In a script without spaces, each character counts as a word.
_WORD = rf"(?:[{UNSPACED}]|[\S--[{UNSPACED}]]+)"
_LEAD_IN = regex.compile(rf"(?V1)(?:{_WORD}\s*){{0,{LEAD_IN_WORDS}}}", regex.REVERSE)


class Invalid(StrEnum):
    """The reasons why a construction makes no task."""

    NO_SPAN = "no_span"
    ABSENT = "absent"
    PUNCTUATION = "punctuation"
    TOO_LARGE = "too_large"
    FREQUENT = "frequent"
    OVERLONG = "overlong"  # the masks made the query too long for the context
    NO_TESTS = "no_tests"  # a record of code, in a run that judges code by its tests

    def record(self) -> dict[str, Any]:
        return {"invalid": self.value, "query": None, "target": None, "hidden": ()}


@dataclass(frozen=True)
class Masked:
    query: str
    target: str
    mask: str
    places: tuple[Span, ...] = ()  # the start and end of each hidden span of the document

    @cached_property
    def fields(self) -> dict[str, str]:
        return {"query": self.query, "mask": self.mask, "lead_in": self.lead_in}

    @property
    def lead_in(self) -> str:
        """Returns the words just before the first mask, from which a small model can continue."""
        found = _LEAD_IN.match(self.query.partition(self.mask)[0])
        return found[0].rstrip() if found else ""

    def accuracy(self, matches: Sequence[bool]) -> float:
        """Returns the fraction of its solutions that match (Eq. 4), or 0 without any."""
        return fmean(matches) if matches else 0.0

    def is_usable(self, has_mixed_results: bool) -> bool:
        return has_mixed_results

    def record(self) -> dict[str, Any]:
        return {"invalid": None, "query": self.query, "target": self.target, "hidden": self.places}


class Masker:
    """Hides spans in one document."""

    def __init__(
        self, document: str, mask: str, max_share: float, case_sensitive: bool, max_occurrences: int = 0
    ) -> None:
        self._document = document
        self._mask = mask
        self._max_share = max_share
        self._case_sensitive = case_sensitive
        self._max_occurrences = max_occurrences  # 0 is no limit

    @cached_property
    def _boundaries(self) -> Boundaries:
        return Boundaries(self._document)

    @cached_property
    def _verbatim(self) -> Normalised:
        return Normalised.of(self._document)

    @cached_property
    def _folded(self) -> Normalised:
        return Normalised.of(self._document, partial(fold, case_sensitive=self._case_sensitive))

    @cached_property
    def _canonical(self) -> Normalised:
        """Returns the document as exact match sees it."""
        return self._folded.without(OPTIONAL_SPACE)

    @cached_property
    def _canonical_in_turkish(self) -> Normalised:
        in_turkish = partial(fold, case_sensitive=self._case_sensitive, turkish=True)
        return Normalised.of(self._document, in_turkish).without(OPTIONAL_SPACE)

    @property
    def mask(self) -> str:
        """Returns a mask that the document does not hold as text."""
        return self._unused_mask(key="\0")  # There is no target here, and no mask spells this key.

    def hide(self, span: str | None) -> Masked | Invalid:
        """Masks the span, and every other place in the document that exact match would accept for it."""
        if span is None or not span.strip():
            return Invalid.NO_SPAN
        key = canonical(span, self._case_sensitive)
        if not _MEANINGFUL.search(str(key)):
            return Invalid.PUNCTUATION
        document = self._document
        occurrences = self._occurrences(span)
        if not occurrences:
            return Invalid.ABSENT
        places = _merge([*occurrences, *self._whole(self._spellings(span, key))])
        if sum(end - start for start, end in places) > self._max_share * len(document):
            return Invalid.TOO_LARGE
        if 0 < self._max_occurrences < len(places):
            return Invalid.FREQUENT
        mask = self._unused_mask(key)
        start, end = occurrences[0]
        return Masked(_with_masks(document, places, mask), document[start:end], mask, tuple(places))

    def without(self, *spans: str) -> str:
        """Returns the document with the mask wherever exact match would accept its text for one of the spans."""
        places = []
        for span in set(spans):
            key = canonical(span, self._case_sensitive)
            if _MEANINGFUL.search(str(key)):
                places += [*self._occurrences(span), *self._whole(self._spellings(span, key))]
        return _with_masks(self._document, _merge(places), self._mask)

    def _whole(self, places: Iterator[Span]) -> list[Span]:
        return [place for place in places if self._boundaries.is_whole(*place)]

    def _occurrences(self, span: str) -> list[Span]:
        """Returns the places that hold the span itself, or else those that differ from it only in optional spaces."""
        wanted = " ".join(span.split())
        if places := self._whole(self._verbatim.find(wanted)):
            return places
        if wanted.replace(" ", "") not in self._verbatim.text.replace(" ", ""):  # which is much quicker to rule out
            return []
        places = self._whole(self._verbatim.without(OPTIONAL_SPACE).find(OPTIONAL_SPACE.sub("", wanted)))
        # The list 3, 250 is not the number 3,250.
        if places and exact_match(span, self._document[slice(*places[0])], self._case_sensitive):
            return places
        return []

    def _spellings(self, span: str, key: str | Decimal) -> Iterator[Span]:
        """Yields every place whose text exact match would accept for the span, whose canonical form is `key`."""
        if isinstance(key, Decimal):
            yield from self._numbers(key)
            return
        yield from self._canonical.find(key)
        if DOTLESS_I in self._document:
            yield from self._canonical_in_turkish.find(str(canonical(span, self._case_sensitive, turkish=True)))

    def _numbers(self, value: Decimal) -> Iterator[Span]:
        """Yields every place that spells the value, whether its commas mark thousands or separate numbers."""
        text = self._folded.text
        for found in chain(NUMBER.finditer(text), _UNGROUPED_NUMBER.finditer(text)):
            # A sign may be an operator, so the number is also tried without it.
            for number in {found[0], found[0].lstrip("+-")}:
                if Decimal(number.replace(",", "")) != value:
                    continue
                place = self._folded.in_document(found.end() - len(number), found.end())
                if place and not self._boundaries.joins_arguments(*place):
                    yield place

    def _unused_mask(self, key: str | Decimal) -> str:
        """Returns the mask, numbered if the document holds it as text or if it would spell the target."""
        stem = self._mask.rstrip("]>)}|")
        closing = self._mask[len(stem) :]
        numbered = set(re.findall(rf"{re.escape(stem)}\d+{re.escape(closing)}", self._document))
        for number in count(1):
            mask = self._mask if number == 1 else f"{stem}{number}{closing}"
            if mask in numbered or mask in self._document:
                continue
            if canonical(mask.strip("[]<>(){}|"), self._case_sensitive) != key:
                return mask
        raise AssertionError


def mentions(text: str, span: str, case_sensitive: bool) -> bool:
    """Tells whether the text holds the span as whole words. Unlike masking it is quick, and tries no other spelling."""
    if not case_sensitive:
        text, span = text.casefold(), span.casefold()
    return last_mention(" ".join(span.split()), " ".join(text.split())) is not None


def _with_masks(document: str, places: list[Span], mask: str) -> str:
    shown = []
    position = 0
    for start, end in places:
        shown.append(document[position:start])
        position = end
    shown.append(document[position:])
    return mask.join(shown)


def _merge(places: list[Span]) -> list[Span]:
    """Sorts the places, and joins those that overlap."""
    merged: list[Span] = []
    last_start = last_end = 0
    for start, end in sorted(places):
        if start < last_end:
            last_end = max(end, last_end)
            merged[-1] = (last_start, last_end)
        else:
            last_start, last_end = start, end
            merged.append((start, end))
    return merged
