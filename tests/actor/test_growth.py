"""What a row costs as it grows, counted in operations and elements rather than timed."""

from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_alive.actor import logprobs
from megatron_alive.actor.attention import tree as attention
from megatron_alive.actor.data_parallel import shard_updates
from megatron_alive.actor.packing import pack
from megatron_alive.actor.settings import actor_settings
from megatron_alive.models.architecture import read_architecture
from megatron_alive.objective.samples import Sample, WeightedSample
from megatron_alive.objective.terms import LossTerm
from tests.actor.test_packing import weighted
from tests.support.ranks import actor_config


class Sizes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest = self.scores = 0

    def __torch_dispatch__(self, function, _types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        self.largest = max([self.largest, *(leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf))])
        if function.__name__.startswith("_scaled_dot_product_flash_attention_for_cpu."):
            self.scores += arguments[0].shape[2] * arguments[1].shape[2]
        return result


def cost(branches, vocabulary=1024):
    ((row,),) = pack(weighted([([1] * 16, [2 + branch] * 17) for branch in range(branches)]), 10**6, 1, 1, 100)
    heads, weight = torch.randn(len(row.tokens), 1, 8, requires_grad=True), torch.randn(vocabulary, 8)
    alone, labels = SimpleNamespace(rank=lambda: 0, size=lambda: 1), torch.zeros(len(heads), dtype=torch.long)
    with Sizes() as sizes:
        hidden = attention.tree_attention(heads, heads, heads, attention.Tree(row.reach, heads.device))
        head = logprobs.Head(vocabulary, alone, is_float32=False, keeps_logits=False)
        logprobs.token_scores(hidden[:, 0], weight, labels, torch.ones(len(heads)), head).logprobs.sum().backward()
    return sizes


def test_ten_times_the_branches_make_no_tensor_of_the_rows_square_or_of_all_its_logits(monkeypatch):
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 2**14)
    few, many = cost(10), cost(100)
    assert few.largest == many.largest == 2**14
    assert 0 < many.scores <= 10 * few.scores


def test_a_rank_is_dealt_only_its_own_rows(tiny):
    samples = [Sample(n, "fcp", np.full(8, n, np.int32), np.full(9, n, np.int32)) for n in range(12)]
    config = actor_config(tiny("qwen3"), "parallel.data=4")
    dealt = shard_updates(
        [[WeightedSample(sample, LossTerm(sample.term), 1.0) for sample in samples]],
        actor_settings(config),
        read_architecture(tiny("qwen3")),
        False,
    )
    held = [sorted({int(label) for row in update.rows for label in row.labels}) for (update,) in dealt]
    assert sorted(held) == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 10, 11]]
