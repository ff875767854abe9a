import random

import pytest
import torch

pytest.importorskip("hypothesis")  # `make test-gpu` does without it.

from hypothesis import given, settings

from megatron_alive.actor.attention import tree as attention
from megatron_alive.actor.attention.parts import PlainPart
from tests.actor.test_packing import SEQUENCES
from tests.support.attention import assert_is_dense_attention, by_flash, tree_of

pytestmark = pytest.mark.gpu_path


def by_plain_products(query, key, value, tree):
    return attention.attend(query, key, value, [PlainPart(*block) for block in tree.blocks])


@pytest.mark.parametrize("attend", [attention.tree_attention, by_plain_products])
@settings(max_examples=40)
@given(SEQUENCES)
def test_values_and_gradients_are_those_of_a_dense_mask(attend, sequences):
    assert_is_dense_attention(attend, sequences)


def test_leaves_that_are_cut_into_chains():
    long = attention.LEAF_TOKENS + 9
    assert_is_dense_attention(attention.tree_attention, [([1, 2], [3] * long), ([1, 2], [4] * 2 * long)])


@pytest.mark.parity
@pytest.mark.parametrize("limit", [0, 1, attention.COPY_LIMIT])
@settings(max_examples=30)
@given(SEQUENCES)
def test_the_fused_kernel_whichever_prefixes_are_copied(limit, sequences):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "COPY_LIMIT", limit)
        # A few of bf16's steps of 2^-8, on values of about 1.
        assert_is_dense_attention(by_flash, sequences, torch.bfloat16, 3e-2)


@pytest.mark.parametrize(("answer", "parts"), [(20, 2), (1000, 1)])
def test_a_prefix_is_copied_only_for_long_branches(answer, parts):
    prefix = random.Random(0).choices(range(99), k=1000)
    _, tree = tree_of([(prefix, [n] * answer) for n in range(12)], "cpu")
    tokens = torch.arange(1000 + 12 * (answer - 1))
    assert len(tree.flash_parts) == parts
    assert sum(len(tokens[part.keys]) for part in tree.flash_parts) <= 2 * len(tokens)


def test_threads_that_do_not_divide_the_key_value_heads_give_the_same(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    assert_is_dense_attention(attention.tree_attention, [([1, 2, 3], [4, 5, 6]), ([1, 2, 3], [7, 8])])
