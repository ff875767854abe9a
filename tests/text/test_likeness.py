import math
from itertools import combinations
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_alive.text.likeness import bleu, cluster_sizes


def test_bleu_by_hand():
    scores = bleu([text.split() for text in ("a a b c d", "a b c d e f", "x y", "")])
    # Of the first's words 4 of 5 match, since its second `a` is one too many; then 3 of 4, 2 of 3 and 1 of 2.
    assert scores[0, 1] == pytest.approx(math.exp(1 - 6 / 5) * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25)
    assert scores[1, 0] == pytest.approx((4 / 6 * 3 / 5 * 2 / 4 * 1 / 3) ** 0.25)
    assert scores[2, 2] == pytest.approx((1 * 1 * 0.1 * 0.1) ** 0.25)
    assert scores[0, 2] == scores[3, 0] == scores[0, 3] == 0


def joined_one_pair_at_a_time(texts):
    """Returns None if two pairs tie, since either may then join first."""
    scores, clusters = bleu([text.split() for text in texts]), [[number] for number in range(len(texts))]
    while True:
        means = [
            (fmean(scores[min(i, j), max(i, j)] for i in a for j in b), a, b) for a, b in combinations(clusters, 2)
        ]
        joinable = sorted((entry for entry in means if entry[0] > 0.5), reverse=True)
        if not joinable:
            return [next(len(own) for own in clusters if number in own) for number in range(len(texts))]
        if len(joinable) > 1 and joinable[0][0] - joinable[1][0] < 1e-9:
            return None
        _, first, second = joinable[0]
        first += second
        clusters.remove(second)


@given(st.lists(st.lists(st.sampled_from("ab"), min_size=4, max_size=14).map(" ".join), max_size=9))
def test_the_clusters_are_those_of_plain_average_linkage(texts):
    assert joined_one_pair_at_a_time(texts) in (None, cluster_sizes(texts))


def test_a_batch_that_has_collapsed_is_one_cluster():
    assert cluster_sizes(["How many primes are below one hundred?"] * 300 + ["Why?"]) == [300] * 300 + [1]
