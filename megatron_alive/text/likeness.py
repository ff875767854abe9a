"""Sorts texts into clusters of like wording, as R-Zero does: by BLEU, with average linkage."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

LONGEST_NGRAM = 4
NO_MATCH = 0.1  # what counts as the matches of an n-gram length that has none
Matrix = NDArray[np.float64]


def cluster_sizes(texts: Sequence[str], least_bleu: float = 0.5) -> list[int]:
    """Returns the size of each text's cluster. Two clusters join while their texts' mean BLEU is above `least_bleu`."""
    likeness = np.triu(bleu([text.split() for text in texts]), 1)  # BLEU has a direction: the later is the reference.
    likeness += likeness.T
    np.fill_diagonal(likeness, -np.inf)
    cluster, sizes = np.arange(len(texts)), np.ones(len(texts), int)
    # Under average linkage, two clusters that are each other's nearest can join before any likelier pair elsewhere.
    for start in range(len(texts)):
        chain = [start]
        while chain and likeness[chain[-1]].max() > least_bleu:
            last, nearest = chain[-1], int(likeness[chain[-1]].argmax())
            if len(chain) == 1 or likeness[last, chain[-2]] < likeness[last, nearest]:
                chain.append(nearest)
                continue
            kept = chain[-2]
            joined = (sizes[kept] * likeness[kept] + sizes[last] * likeness[last]) / (sizes[kept] + sizes[last])
            likeness[kept], likeness[:, kept] = joined, joined
            likeness[last], likeness[:, last] = -np.inf, -np.inf
            sizes[kept] += sizes[last]
            cluster[cluster == last] = kept
            chain = chain[:-2] or [start]
    return [int(size) for size in sizes[cluster]]


def bleu(texts: Sequence[list[str]]) -> Matrix:
    """Returns the BLEU of each row's words, with each column's as the reference."""
    lengths = np.array([len(words) for words in texts], float)[:, None]
    scores = np.exp(np.minimum(0, 1 - lengths.T / np.maximum(lengths, 1)))  # the penalty for brevity
    for size in range(1, LONGEST_NGRAM + 1):
        matches = _shared_ngrams(texts, size)
        if size == 1:
            scores[matches == 0] = 0
        precisions = np.maximum(matches, NO_MATCH) / np.maximum(lengths - size + 1, 1)
        scores *= precisions ** (1 / LONGEST_NGRAM)
    return scores


def _shared_ngrams(texts: Sequence[list[str]], size: int) -> Matrix:
    holders = defaultdict(list)  # for each n-gram and each further copy of it, the texts that have that
    for number, words in enumerate(texts):
        ngrams = Counter(tuple(words[start : start + size]) for start in range(len(words) - size + 1))
        for ngram, copies in ngrams.items():
            for copy in range(copies):
                holders[ngram, copy].append(number)
    shared = np.zeros((len(texts), len(texts)))
    for numbers, ngram_count in Counter(map(tuple, holders.values())).items():
        shared[np.ix_(numbers, numbers)] += ngram_count
    return shared
