"""Saves and loads a rank's part of a checkpoint, straight from and into the memory that it trains in.

Megatron's distributed optimizer gives each data-parallel rank a range of each flattened parameter. Such a range is at
most three rectangles of the weight, so it is stored by its place in the whole model, and any layout can read it.
"""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from megatron_alive.actor.optimizer import SLOW, Optimizer
from megatron_alive.actor.shards import Shard, Shards
from megatron_alive.checkpoint.distributed import Chunk, MegatronReader, write_chunks, write_metadata

# Returns a tensor that has the values of the given one, which may be offloaded.
Readable = Callable[[Tensor], Tensor]


def save_checkpoint(
    folder: Path,
    shards: Shards,
    optimizer: Optimizer,
    with_optimizer: bool,
    readable: Readable,
    on_host: dist.ProcessGroup,
) -> None:
    """Writes this rank's chunks, and on rank 0 the metadata of all. Every rank must call it.

    It takes no memory on the GPU and waits in no kernel there, since colocated servers are generating meanwhile.
    """
    stored = write_chunks(folder, dist.get_rank(), _chunks_to_save(shards, optimizer, with_optimizer, readable))
    everyone: Any = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(stored, everyone, dst=0, group=on_host)
    if dist.get_rank() == 0:
        write_metadata(folder, shards.blocks, [chunk for own in everyone for chunk in own])


def load_checkpoint(folder: Path, shards: Shards, optimizer: Optimizer, updates: int | None) -> None:
    """Reads the weights, and the optimizer's state after so many `updates`. With None, it reads only the weights.

    A slow copy that the checkpoint lacks, as in a branch that takes up a hinted term, starts from its weights.
    """
    reader = MegatronReader(folder)
    reads_slow_copy = updates is not None and any(key.startswith(_prefix(SLOW)) for key in reader.shapes())
    chunks: list[Chunk] = []
    for shard in shards.held:
        chunks += _rectangles(shard, shard.parameter.detach().view(-1), 0)
        if updates is not None:
            chunks += _optimizer_chunks(shard, optimizer, Tensor.detach)
    reader.fill([chunk for chunk in chunks if reads_slow_copy or chunk.prefix != _prefix(SLOW)])
    if updates is None:
        optimizer.adopt_weights()
    else:
        optimizer.set_updates(updates)
    if not reads_slow_copy and any(SLOW in state.tensors for state in optimizer.state.values()):
        optimizer.restart_slow_copy()


def _prefix(state_name: str) -> str:
    return f"optimizer.state.{state_name}."


def _chunks_to_save(shards: Shards, optimizer: Optimizer, with_optimizer: bool, readable: Readable) -> Iterator[Chunk]:
    for shard in shards.held:
        flat = readable(shard.parameter.detach()).view(-1)
        if not shard.parameter.requires_grad and shard.is_main_replica:
            yield from _rectangles(shard, flat, 0)
        # Replicas share the writing of their weights as they share the optimizer.
        state = optimizer.state.get(shard.parameter)
        if state and not shard.is_copy:
            yield from _rectangles(shard, flat[state.start : state.end], state.start)
            if with_optimizer:
                yield from _optimizer_chunks(shard, optimizer, readable)


def _optimizer_chunks(shard: Shard, optimizer: Optimizer, readable: Readable) -> Iterator[Chunk]:
    if state := optimizer.state.get(shard.parameter):
        for name, flat in state.tensors.items():
            yield from _rectangles(shard, readable(flat), state.start, _prefix(name))


def _rectangles(shard: Shard, flat: Tensor, start: int, prefix: str = "") -> Iterator[Chunk]:
    """Yields the part of the shard that `flat` covers, which holds the flattened parameter from `start` on.

    That is the end of a row, some whole rows, and the beginning of a row. The vocabulary's padding is left out.
    """
    # A vector has no column, and a convolution's weight has an axis of length 1 before its columns.
    first_row, *first_column = shard.offset
    between = shard.data.shape[1:-1]
    width = math.prod(shard.data.shape[1:])
    rows = min(len(shard.data), shard.weight.shape[0] - first_row)
    position = max(start, shard.start)
    end = min(start + len(flat), shard.start + rows * width)
    while position < end:
        row, column = divmod(position - shard.start, width)
        if column == 0 and end - position >= width:
            shape = (end - position) // width, width
        else:
            shape = 1, min(width - column, end - position)
        data = flat[position - start :][: math.prod(shape)]
        if first_column:
            offset = first_row + row, *first_column[:-1], first_column[-1] + column
            yield Chunk(shard.weight, offset, data.view(shape[0], *between, shape[1]), prefix)
        else:
            yield Chunk(shard.weight, (first_row + row,), data, prefix)
        position += len(data)
