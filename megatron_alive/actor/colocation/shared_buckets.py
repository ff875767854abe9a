"""Brings the weights, a bucket at a time, into a buffer on every rank's GPU, where a colocated server reads them."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_alive.actor.shards import Shards
from megatron_alive.models.table import FLOAT32_NAMES, served_shapes
from megatron_alive.models.tensors import buckets, served_tensors
from megatron_alive.rollout.vllm_plugin.shared_buffer import Handle, create_buffer, device_name, finish_copies


class SharedBuckets:
    """Every rank must make one, and run `stream` to its end."""

    def __init__(self, shards: Shards, bucket_bytes: float, on_host: dist.ProcessGroup) -> None:
        self._shards = shards
        self._bucket_bytes = bucket_bytes
        self._device, itemsize = shards.device, shards.dtype.itemsize
        shapes = served_shapes(shards.architecture).items()
        sizes = [math.prod(shape) * (4 if name.endswith(FLOAT32_NAMES) else itemsize) for name, shape in shapes]
        size = max(*sizes, min(sum(sizes), int(bucket_bytes)))
        self._buffer, handle = create_buffer(size, self._device)
        self._on_host = on_host  # the group in which ranks wait for the servers
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, (device_name(self._device), handle), group=self._on_host)
        self.handles: dict[str, Handle] = dict(everyone)

    def stream(self) -> Iterator[dict[str, Tensor]]:
        """Yields each bucket once every rank's buffer holds it. Only on rank 0 does a bucket list its tensors."""
        for block in self._shards.blocks:
            tensors = served_tensors(self._shards.architecture, self._shards.gather(block))
            own = [dict(bucket) for bucket in buckets(tensors, self._bucket_bytes)]
            message = [[sum(tensor.nbytes for tensor in bucket.values()) for bucket in own]]
            dist.broadcast_object_list(message, src=0, group=self._on_host)
            for size in message[0]:
                bucket = own.pop(0) if own else {}
                if bucket:
                    torch.cat([part.flatten().view(torch.uint8) for part in bucket.values()], out=self._buffer[:size])
                dist.broadcast(self._buffer[:size], src=0)
                finish_copies(self._device)
                dist.barrier(self._on_host)
                yield bucket
                dist.barrier(self._on_host)  # The servers have read it.
