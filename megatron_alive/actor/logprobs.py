"""Tokens' log-probabilities and entropies. Logits are made a chunk at a time, and stay split over the TP ranks."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_alive.actor.settings import CHUNK_LOGITS, FUSED_CHUNK_LOGITS
from megatron_alive.actor.torch_layers.fusion import Fused, fused
from megatron_alive.actor.torch_layers.products import add_product, float32_product
from megatron_alive.base.progress import note_progress


@dataclass(frozen=True)
class Head:
    """How the output layer is computed."""

    vocabulary: int
    group: dist.ProcessGroup  # the ranks over which it is split
    is_float32: bool  # its logits are not rounded
    keeps_logits: bool  # for the backward pass, which otherwise computes all but the last chunk's again


@dataclass(frozen=True)
class Scores:
    logprobs: Tensor  # of each label
    entropy: Tensor | None  # of the distribution that it was drawn from, if that was asked for


def token_scores(
    hidden: Tensor, weight: Tensor, labels: Tensor, temperatures: Tensor, head: Head, with_entropy: bool = False
) -> Scores:
    """Returns the scores of each label.

    `weight` is this rank's shard of the output layer, whose gradient goes straight into Megatron's `main_grad`. The
    gradient of `hidden` must still be summed over the ranks.
    """
    first_id = head.group.rank() * len(weight)
    # Rows past the vocabulary only pad it to a multiple of TP, and must stay out of the softmax.
    real_rows = max(0, min(len(weight), head.vocabulary - first_id))
    own_labels = labels - first_id
    return Scores(*_TokenScores.apply(hidden, weight, own_labels, temperatures[:, None], real_rows, head, with_entropy))


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    step = max(1, (FUSED_CHUNK_LOGITS if Fused.is_enabled else CHUNK_LOGITS) // len(weight))
    # From the end, so that the last chunk, whose result the backward pass reuses, is a full one.
    return [slice(max(0, end - step), end) for end in range(len(hidden), 0, -step)][::-1]


def _logits(hidden: Tensor, weight: Tensor, real_rows: int, head: Head) -> Tensor:
    logits = float32_product(hidden, weight.T) if head.is_float32 else hidden @ weight.T
    if real_rows < len(weight):
        logits[:, real_rows:] = -torch.inf
    return logits


@fused(kernels=2)
def _log_sum_exp(logits: Tensor, temperatures: Tensor) -> Tensor:
    largest = logits.amax(dim=1, keepdim=True) / temperatures
    return (logits / temperatures).sub_(largest).exp_().sum(dim=1, keepdim=True).log() + largest


@fused(kernels=1)
def _to_scaled_softmax(logits: Tensor, temperatures: Tensor, lse: Tensor, scale: Tensor) -> None:
    logits.copy_((logits / temperatures).sub_(lse).exp_().mul_(scale))


def _log_softmax(logits: Tensor, temperatures: Tensor, lse: Tensor) -> Tensor:
    """It is kept finite, since the padding's probability of 0 times its logarithm would be NaN."""
    return (logits / temperatures).sub_(lse).clamp_(min=torch.finfo(torch.float32).min)


@fused(kernels=1)
def _entropy(logits: Tensor, temperatures: Tensor, lse: Tensor) -> Tensor:
    logprobs = _log_softmax(logits, temperatures, lse)
    return -logprobs.exp().mul_(logprobs).sum(dim=1, keepdim=True)


@fused(kernels=1)
def _to_scaled_softmax_and_entropy(
    logits: Tensor, temperatures: Tensor, lse: Tensor, scale: Tensor, entropy_scale: Tensor
) -> None:
    logprobs = _log_softmax(logits, temperatures, lse)
    probabilities = logprobs.exp()
    logits.copy_(logprobs.mul_(probabilities).mul_(-entropy_scale).addcmul_(probabilities, scale))


class _TokenScores(torch.autograd.Function):
    """Whatever it has one of for each token is a column, [tokens, 1]."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        temperatures: Tensor,
        real_rows: int,
        head: Head,
        with_entropy: bool,
    ) -> tuple[Tensor, Tensor | None]:
        is_local = ((labels >= 0) & (labels < real_rows))[:, None]
        columns = torch.where(is_local, labels[:, None], 0)
        column_logits, own_lse, own_entropy = temperatures.new_zeros(3, len(hidden), 1)
        ctx.logits = {}  # by the first token of their chunk
        for chunk in _chunks(hidden, weight):
            if not (head.keeps_logits and ctx.needs_input_grad[0]):
                ctx.logits.clear()
            logits = ctx.logits[chunk.start] = _logits(hidden[chunk], weight, real_rows, head)
            column_logits[chunk] = logits.gather(1, columns[chunk])
            own_lse[chunk] = _log_sum_exp(logits, temperatures[chunk])
            if with_entropy:
                own_entropy[chunk] = _entropy(logits, temperatures[chunk], own_lse[chunk])
            del logits
            note_progress()
        column_logits /= temperatures
        own = torch.stack([torch.where(is_local, column_logits, 0), own_lse, own_entropy])
        by_rank = [own]
        if head.group.size() > 1 and len(hidden):
            by_rank = [torch.empty_like(own) for _ in range(head.group.size())]
            dist.all_gather(by_rank, own, head.group)
        label_logits, lse_by_rank, entropy_by_rank = torch.stack(by_rank, dim=1)
        lse = lse_by_rank.logsumexp(dim=0)
        entropy = None
        if with_entropy:  # It is that of choosing a rank's shard, plus the mean of those within the shards.
            shares = (lse_by_rank - lse).exp()
            entropy = (torch.special.entr(shares) + shares * entropy_by_rank).sum(dim=0)[:, 0]
        ctx.save_for_backward(hidden, weight, columns, column_logits, is_local, temperatures, lse, entropy)
        ctx.real_rows, ctx.head = real_rows, head
        return (label_logits.sum(dim=0) - lse)[:, 0], entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, columns, column_logits, is_local, temperatures, lse, entropy = ctx.saved_tensors
        # The logits' gradient is the softmax less the label's one-hot vector, times `scale`.
        scale = -gradients[0][:, None] / temperatures
        column_probabilities = (column_logits - lse).exp()
        grad_columns = (column_probabilities - is_local.float()) * scale
        if entropy is not None:  # The entropy's gradient is -p log p - p × entropy, for each logit's probability p.
            entropy_scale = gradients[1][:, None] / temperatures
            softmax_scale = -entropy[:, None] * entropy_scale
            grad_columns += torch.special.entr(column_probabilities) * entropy_scale
            grad_columns += column_probabilities * softmax_scale
            scale = scale + softmax_scale
        grad_hidden = torch.empty_like(hidden)
        for chunk in reversed(_chunks(hidden, weight)):
            note_progress()
            logits = ctx.logits.pop(chunk.start, None)
            if logits is None:
                logits = _logits(hidden[chunk], weight, ctx.real_rows, ctx.head)
            factors = temperatures[chunk], lse[chunk], scale[chunk]
            if entropy is None:
                _to_scaled_softmax(logits, *factors)
            else:
                _to_scaled_softmax_and_entropy(logits, *factors, entropy_scale[chunk])
            grad_logits = logits.to(hidden.dtype).scatter_(1, columns[chunk], grad_columns[chunk].to(hidden.dtype))
            torch.mm(grad_logits, weight, out=grad_hidden[chunk])
            if weight.requires_grad:
                add_product(weight.main_grad, grad_logits.T, hidden[chunk])
            del logits, grad_logits
        return grad_hidden, None, None, None, None, None, None


def select_rows(rows: Tensor, index: Tensor) -> Tensor:
    """Returns `rows[index]`, with a gradient that is summed in float32. On a GPU torch adds in the rows' precision."""
    return _SelectRows.apply(rows, index)


class _SelectRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape = rows.shape
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (grad_output,) = gradients
        (index,) = ctx.saved_tensors
        grad_rows = grad_output.new_zeros(ctx.shape, dtype=torch.float32).index_add_(0, index, grad_output.float())
        return grad_rows.to(grad_output.dtype), None
