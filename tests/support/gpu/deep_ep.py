"""DeepEP's buffer over gloo, written the slow way. Megatron's `flex` dispatcher and its autograd functions are real."""

from types import SimpleNamespace

import torch
import torch.distributed as dist

SIZES = SimpleNamespace(get_nvl_buffer_size_hint=lambda *_: 1, get_rdma_buffer_size_hint=lambda *_: 0)


class EventHandle:
    pass


class EventOverlap:
    def __init__(self, event=None):
        pass

    def current_stream_wait(self):
        pass


class Buffer:
    """A token goes once to each rank that has any of its experts. Those ranks' results come back as their sum."""

    def __init__(self, group, num_nvl_bytes, num_rdma_bytes):
        self.group, self.num_nvl_bytes, self.num_rdma_bytes = group, num_nvl_bytes, num_rdma_bytes

    @staticmethod
    def set_num_sms(count):
        assert count % 2 == 0

    @staticmethod
    def get_dispatch_config(_ranks):
        return SIZES

    get_combine_config = get_dispatch_config

    def get_dispatch_layout(self, topk_idx, num_experts, **_):
        assert topk_idx.dtype == torch.int64
        owners = topk_idx // (num_experts // self.group.size())
        is_in_rank = torch.stack([(owners == rank).any(1) for rank in range(self.group.size())], dim=1)
        by_expert = topk_idx.flatten().bincount(minlength=num_experts)
        return is_in_rank.sum(0), None, by_expert, is_in_rank, EventOverlap()

    def _exchange(self, parts):
        everyone = [None] * self.group.size()
        dist.all_gather_object(everyone, [part.detach().clone() for part in parts], self.group)
        return [sent[self.group.rank()] for sent in everyone]

    def _send(self, tensor, is_in_rank):
        return self._exchange([tensor[goes] for goes in is_in_rank.T])

    def dispatch(self, x, handle=None, topk_idx=None, topk_weights=None, **layout):
        assert x.dtype == torch.bfloat16 and x.dim() == 2 and x.is_contiguous()
        if handle:
            return torch.cat(self._send(x, handle.is_in_rank)), None, None, None, None, EventOverlap()
        assert topk_weights.dtype == torch.float32
        is_in_rank = layout["is_token_in_rank"]
        own_experts = len(layout["num_tokens_per_expert"]) // self.group.size()
        received = self._send(x, is_in_rank)
        experts = torch.cat(self._send(topk_idx, is_in_rank)) - own_experts * self.group.rank()
        is_own = (experts >= 0) & (experts < own_experts)
        weights = torch.cat(self._send(topk_weights, is_in_rank)) * is_own
        counts = experts[is_own].bincount(minlength=own_experts).tolist()
        handle = SimpleNamespace(is_in_rank=is_in_rank, sizes=[len(part) for part in received])
        return torch.cat(received), experts.where(is_own, -1), weights, counts, handle, EventOverlap()

    def combine(self, x, handle, topk_weights=None, **_):
        def summed(tensor):
            total = torch.zeros(len(handle.is_in_rank), tensor.shape[1])
            for goes, part in zip(handle.is_in_rank.T, self._exchange(tensor.split(handle.sizes)), strict=True):
                total[goes] += part
            return total.to(tensor.dtype)

        assert x.dtype == torch.bfloat16
        return summed(x), None if topk_weights is None else summed(topk_weights), EventOverlap()
