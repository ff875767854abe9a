"""Spares a server work while it starts. `serve.py` does the same for its imports."""

import mmap
from contextlib import suppress
from typing import Any

import torch


def copy_tokenizers_on_demand() -> None:
    """vLLM fills a pool with copies of the tokenizer, for prompts that come as text. An empty pool grows by itself."""
    from vllm.renderers import base

    make_pool = base.maybe_make_thread_pool
    base.maybe_make_thread_pool = lambda tokenizer, _copies: make_pool(tokenizer, 0)


def repeat_dummy_rows() -> None:
    """A CPU draws random numbers slowly and on one core, and the first weight sync replaces them all."""
    from vllm.model_executor.model_loader import dummy_loader

    draw = dummy_loader.initialize_single_dummy_weight

    def draw_one_row(tensor: torch.Tensor, **options: Any) -> None:
        if tensor.dim() < 2:
            return draw(tensor, **options)
        draw(tensor.data[:1], **options)
        tensor.data[1:] = tensor.data[:1]

    dummy_loader.initialize_single_dummy_weight = draw_one_row


def zero_the_cache_on_demand() -> None:
    """vLLM would write zeros to the CPU's whole KV cache. Linux gives each page its zeros when it is first used."""
    # A CPU worker must import vLLM's allocator itself, after it has patched torch. So we wait until it needs a cache.
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    initialize = WorkerWrapperBase.initialize_from_config

    def initialize_untouched(wrapper: Any, *arguments: Any, **options: Any) -> None:
        from vllm.v1.worker import utils

        utils._allocate_kv_cache_buffer = _untouched_zeros
        initialize(wrapper, *arguments, **options)

    WorkerWrapperBase.initialize_from_config = initialize_untouched


def _untouched_zeros(size: int, _device: torch.device) -> torch.Tensor:
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # Not every kernel has them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.int8)
