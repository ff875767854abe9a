"""Tokenises shared text once, for the tokenizers that provably cannot merge across the start of a word.

A *seam* lies before each space that follows something other than white space, and a *word* runs from one seam to the
next. So a run of white space is never cut, and a text in a script without spaces is one long word.
"""

import re
import sys
import threading
from array import array
from collections.abc import Callable, Sequence
from itertools import accumulate, filterfalse, pairwise
from typing import Any

import numpy as np
import regex
import tokenizers
from numpy.typing import NDArray

CACHE_BYTES = 2**25  # of each cache
ENTRY_BYTES = 80  # what Python takes for an entry, besides its text and its ids
_SPACE_MARK = "▁"  # SentencePiece's space, which a text may hold too
_DIVIDER = " \x7f"  # a word that texts hardly ever hold
_SEAM = re.compile(rf"(?<=[^\s{_SPACE_MARK}]) ")
_WORD = re.compile(rf"(?s).[^ ]*+(?:(?<=[\s{_SPACE_MARK}]) [^ ]*+)*+")

# The split patterns that we can reason about. A branch matches only white space, or else it has an optional first
# character and then a `later` part. None looks behind, and none looks ahead from anything but white space.
_CHARACTER = r"(?:\[(?:\\.|[^\\\[\]])+\]|\\p\{\w+\}|[\w'])"
_CONTRACTIONS = r"\(\?i:['\w|]+\)"
_REPEAT = r"(?:[?*+]|\{\d+(?:,\d+)?\})?"
_ONLY_SPACES = "|".join(map(re.escape, (r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+")))
_BRANCH = rf"{_ONLY_SPACES}|(?:(?:{_CHARACTER}| )\?)?+(?:(?:(?P<later>{_CHARACTER})|{_CONTRACTIONS}){_REPEAT})++"
_PLAIN_PATTERN = regex.compile(rf"(?:{_BRANCH})(?:\|(?:{_BRANCH}))*")


class CachedEncoder:
    """Encodes as `backend` does, if that `keeps_seams`. Threads may share it."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._divider = self._encode_text(_DIVIDER) or array("i", [-1])  # which no text then holds
        self._words = _Cache(self._encode_words)
        self._passages = _Cache(self._encode_passages)

    def encode(self, parts: Sequence[str]) -> NDArray[np.int32]:
        """Encodes the parts as one text. It is cut at the next seam after each, so one that recurs is found whole."""
        text = "".join(parts)
        seams = (_SEAM.search(text, end) for end in accumulate(map(len, parts)))
        cuts = sorted({0, len(text), *(seam.start() for seam in seams if seam)})
        ids = self._passages.joined([text[start:end] for start, end in pairwise(cuts)])
        return np.frombuffer(ids, np.int32).copy()  # A view of bytes could not be written to.

    def _encode_passages(self, passages: list[str]) -> list[bytes]:
        return [self._words.joined(_WORD.findall(passage)) for passage in passages]

    def _encode_words(self, words: list[str]) -> list[bytes]:
        """Takes words of one text, in its order. Joined, they cost half of what a batch of them does."""
        ids = self._encode_text(_DIVIDER.join(words))
        ends = (np.flatnonzero(np.asarray(ids) == self._divider[-1]) + 1).tolist()  # of the dividers
        if len(ends) != len(words) - 1:  # A word holds the divider's token too.
            return [self._encode_text(word).tobytes() for word in words]
        width = len(self._divider)
        return [ids[start : later - width].tobytes() for start, later in pairwise([0, *ends, len(ids) + width])]

    def _encode_text(self, text: str) -> "array[int]":
        return array("i", self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)


class _Cache:
    """Holds the ids of texts, as bytes. When it is full it starts afresh."""

    def __init__(self, encode: Callable[[list[str]], list[bytes]]) -> None:
        self._encode = encode
        self._ids: dict[str, bytes] = {}
        self._size = 0
        self._lock = threading.Lock()

    def joined(self, texts: list[str]) -> bytes:
        known = self._ids  # It only ever grows, and stays ours if another thread starts afresh.
        if new := list(dict.fromkeys(filterfalse(known.__contains__, texts))):
            ids = self._encode(new)
            with self._lock:
                known.update(zip(new, ids, strict=True))
                self._size += ENTRY_BYTES * len(new) + sum(map(sys.getsizeof, new)) + sum(map(len, ids))
                if self._size > CACHE_BYTES:
                    self._ids, self._size = {}, 0
        return b"".join(map(known.__getitem__, texts))


def keeps_seams(description: dict[str, Any]) -> bool:
    """Tells from a `tokenizer.json` whether every text's ids are those of its words, one after another."""
    for token in description["added_tokens"]:
        if token["rstrip"] or token["single_word"] or _SEAM.search(token["content"]):
            return False
    # NFC composes nothing with a space, and neither makes nor removes white space.
    if any(step["type"] != "NFC" for step in _steps(description["normalizer"], "normalizers")):
        return False
    model, steps = description["model"], _steps(description["pre_tokenizer"], "pretokenizers")
    # Another model, or one whose unknown token is missing, may fail on the divider.
    if model["type"] != "BPE" or model["dropout"] or model["unk_token"] not in (None, *model["vocab"]):
        return False
    if [step["type"] for step in steps] == ["Metaspace"]:
        return steps[0]["replacement"] == _SPACE_MARK and (steps[0]["split"] or _never_merges_across(model))
    # The model sees one split at a time. So one step must split at every seam, and none before it may look across one.
    if any(step["type"] not in ("ByteLevel", "Digits", "Split") for step in steps):
        return False
    for step in steps:
        if step["type"] == "ByteLevel":
            return bool(step["use_regex"])  # GPT-2's pattern, which is one of the plain ones
        if step["type"] == "Split":
            pattern = step["pattern"].get("Regex", "")
            keeps_matches_apart = (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True))
            if not (keeps_matches_apart and _has_spaces_only_first(pattern)):
                return False
            if pattern.endswith(r"|\s+"):  # A match then starts at each seam.
                return True
    return False


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return part.get(key, [part]) if part else []


def _has_spaces_only_first(pattern: str) -> bool:
    """Tells whether, in any match of the pattern, only white space can come before a space."""
    parsed = _PLAIN_PATTERN.fullmatch(pattern)
    if not parsed:
        return False
    later = (tokenizers.pre_tokenizers.Split(tokenizers.Regex(part), "removed") for part in parsed.captures("later"))
    return all(split.pre_tokenize_str(" ") for split in later)


def _never_merges_across(model: dict[str, Any]) -> bool:
    """Tells whether a model that gets the whole text at once has no token in which a word's start follows a word."""
    affixed = model["continuing_subword_prefix"] or model["end_of_word_suffix"]
    if affixed or model["ignore_merges"] or _SPACE_MARK not in model["vocab"]:
        return False
    # Without a stand-in for it, an unknown character vanishes, and the spaces around it meet.
    has_bytes = model["byte_fallback"] and all(f"<0x{byte:02X}>" in model["vocab"] for byte in range(256))
    if not (model["unk_token"] or has_bytes):
        return False
    return not any(_SPACE_MARK in token.lstrip(_SPACE_MARK) for token in model["vocab"])
