"""Moves weights between whole tensors and the ranks' shards of them, a layer at a time.

Where each shard belongs is read from Megatron's own sharded state, so no layout or kernel needs code here.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor, apply_factories, is_main_replica
from torch import Tensor

from megatron_alive.checkpoint.architecture import Architecture
from megatron_alive.checkpoint.table import Shape, blocks, weights
from megatron_alive.checkpoint.tensors import Read, split


@dataclass(frozen=True)
class Place:
    """Of a shard, in a whole weight."""

    key: str
    index: tuple[int, ...]
    offset: Shape
    shape: Shape

    @property
    def window(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.shape, strict=True))


def sharded_weights(gpt: Any) -> dict[str, Any]:
    """Without the layers' extra state, which only FP8 uses and which differs between kernels."""
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    state = gpt.sharded_state_dict(metadata={"dp_cp_group": group})
    return {name: value for name, value in state.items() if not isinstance(value, ShardedObject)}


class Shards:
    def __init__(self, gpt: Any, model: Architecture) -> None:
        """`gpt` must already be wrapped in DDP, which moves its parameters."""
        self._model = model
        self._weights = {(weight.key, weight.index): weight for weight in weights(model)}
        state = sharded_weights(gpt)
        apply_factories(state)
        self._held: dict[tuple[str, tuple[int, ...]], list[tuple[Place, Tensor]]] = defaultdict(list)
        main = []
        for shard in nested_values(state):
            assert isinstance(shard, ShardedTensor)
            axes, data = shard.prepend_axis_num, shard.data.detach()
            place = Place(shard.key, shard.global_offset[:axes], shard.global_offset[axes:], tuple(data.shape))
            self._held[place.key, place.index].append((place, data))
            main += [place] * is_main_replica(shard.replica_id)
        self._dtype, self._device = data.dtype, data.device

        # For each weight, which ranks supply which of its shards.
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, main)
        self._suppliers: dict[tuple[str, tuple[int, ...]], list[tuple[int, Place]]] = defaultdict(list)
        for rank, places in enumerate(everyone):
            for place in places:
                self._suppliers[place.key, place.index].append((rank, place))
        assert self._suppliers.keys() == self._weights.keys(), self._suppliers.keys() ^ self._weights.keys()

    def load(self, read: Read) -> None:
        for name, shards in self._held.items():
            whole = read(self._weights[name])
            for place, data in shards:
                part = whole[place.window]  # shorter than the shard where that holds the vocabulary's padding
                data[: len(part)].copy_(part)
                data[len(part) :].zero_()

    def stream(self) -> Iterator[tuple[str, Tensor]]:
        """Every rank must run this to its end. Rank 0 gets the Hugging Face tensors, holding one layer at a time."""
        for block in blocks(self._model):
            by_rank: dict[int, list[Place]] = defaultdict(list)
            for weight in block:
                for rank, place in self._suppliers[weight.key, weight.index]:
                    by_rank[rank].append(place)
            if dist.get_rank() != 0:
                if places := by_rank.get(dist.get_rank()):
                    dist.send(torch.cat([self._data(place).flatten() for place in places]), dst=0)
                continue
            received = {place: data for rank in sorted(by_rank) for place, data in self._receive(rank, by_rank[rank])}
            for weight in block:
                whole = torch.empty(weight.shape, dtype=self._dtype, device=self._device)
                for _, place in self._suppliers[weight.key, weight.index]:
                    window = whole[place.window]
                    window.copy_(received.pop(place)[: len(window)])
                yield from split(weight, whole)

    def _data(self, place: Place) -> Tensor:
        return next(data for held, data in self._held[place.key, place.index] if held == place)

    def _receive(self, rank: int, places: list[Place]) -> list[tuple[Place, Tensor]]:
        if rank == 0:
            return [(place, self._data(place)) for place in places]
        sizes = [math.prod(place.shape) for place in places]
        message = torch.empty(sum(sizes), dtype=self._dtype, device=self._device)
        dist.recv(message, src=rank)
        return [(place, part.view(place.shape)) for place, part in zip(places, message.split(sizes), strict=True)]
