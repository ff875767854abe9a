"""Attention under a dense mask, in float32, to compare ours with."""

import numpy as np
import torch

from megatron_alive.actor.attention import tree as attention
from megatron_alive.actor.packing import pack
from megatron_alive.objective.samples import Sample, WeightedSample
from megatron_alive.objective.terms import LossTerm
from tests.support.gpu import flash  # noqa: F401 (the operators for CPU tensors)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def by_flash(query, key, value, tree):
    return attention.attend(query, key, value, tree.flash_parts)


def dense_attention(query, key, value, reach):
    index = torch.arange(len(query))
    allowed = (index[None] <= index[:, None]) & (index[:, None] < torch.from_numpy(reach)[None])
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) / query.shape[2] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~allowed.to(query.device), -torch.inf).softmax(-1), value)


def tree_of(sequences, device, multiple=1):
    samples = [Sample(0, "fcp", np.array(prompt, np.int32), np.array(answer, np.int32)) for prompt, answer in sequences]
    ((row,),) = pack(
        [WeightedSample(sample, LossTerm(sample.term), 1.0) for sample in samples], 10**5, 1, multiple, 100
    )
    return row, attention.Tree(row.reach, torch.device(device))


def ours_and_dense(attend, sequences, dtype, heads=(4, 2, 2), head_size=32):
    """Of each: the output, and the gradients of the query, key and value."""
    row, tree = tree_of(sequences, DEVICE, multiple=4)
    torch.manual_seed(0)
    upstream, *inputs = (
        torch.randn(len(row.tokens), n, head_size, device=DEVICE).to(dtype) for n in (heads[0], *heads)
    )
    exact = [tensor.float().requires_grad_() for tensor in inputs]
    ours, dense = attend(*(t.requires_grad_() for t in inputs), tree), dense_attention(*exact, row.reach)
    return (
        [tensor.float() for tensor in (ours, *torch.autograd.grad(ours, inputs, upstream))],
        [dense, *torch.autograd.grad(dense, exact, upstream.float())],
    )


def assert_is_dense_attention(attend, sequences, dtype=torch.float32, tolerance=1e-5):
    torch.testing.assert_close(*ours_and_dense(attend, sequences, dtype), atol=tolerance, rtol=tolerance)
