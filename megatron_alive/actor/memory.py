"""Measures a rank's GPU: what its passes take, and what colocated servers take in their turn."""

import re

import torch

from megatron_alive.actor.messages import MemoryUse

# What must stay free if the weights are to stay beside the servers, whose next batch may be their largest yet.
SPARE_BYTES = 2 * 10**9
# How torch, CUDA, Triton, cuBLAS, cuDNN and NCCL say it. Only torch's own allocator has an exception for it.
OUT_OF_MEMORY = re.compile(r"out of memory|_STATUS_ALLOC_FAILED|Failed to CUDA calloc")


def memory_use() -> MemoryUse:
    """What other processes hold, and CUDA and NCCL in this one, is not room."""
    free, _ = torch.cuda.mem_get_info()
    return MemoryUse(room=free + torch.cuda.memory_reserved(), peak=torch.cuda.max_memory_allocated())


def forget_peak() -> None:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def shortage_in(error: BaseException) -> str | None:
    """Returns the line in which this error says that the GPU's memory ran out, if it does."""
    if isinstance(error, torch.OutOfMemoryError):
        return str(error).partition("\n")[0] or type(error).__name__
    return next((line for line in str(error).splitlines() if OUT_OF_MEMORY.search(line)), None)


class ServersNeed:
    """How far free memory falls while servers, which have their weights already, wake their caches and generate.

    `rollout.memory_share` does not tell, since vLLM's budget leaves out its CUDA context and NCCL.
    """

    def __init__(self) -> None:
        self._bytes: int | None = None  # the most of any turn
        self._free_before = 0

    def is_met(self, share: float) -> bool:
        """Tells whether so much is free now. Before their first turn, the servers may need their whole `share`."""
        free, total = torch.cuda.mem_get_info()
        needed = share * total if self._bytes is None else self._bytes
        return bool(free >= needed + SPARE_BYTES)

    def start_turn(self) -> None:
        self._free_before, _ = torch.cuda.mem_get_info()

    def end_turn(self) -> None:
        """Call it before the servers sleep, while their allocators still hold the most that they have used."""
        free, _ = torch.cuda.mem_get_info()
        self._bytes = max(self._bytes or 0, self._free_before - free)
