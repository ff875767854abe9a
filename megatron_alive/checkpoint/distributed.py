"""Reads and writes Megatron's distributed format (torch's, with layers and experts as leading axes) in one process.

Megatron's own functions need the whole model in memory. These hold one tensor, or one file's worth.
"""

import io
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from megatron_alive.checkpoint.architecture import Architecture
from megatron_alive.checkpoint.table import Weight, blocks
from megatron_alive.checkpoint.tensors import Read
from megatron_alive.errors import UserError

FILE_ELEMENTS = 2**28
# Megatron's name for the object in which it keeps whatever is not sharded.
COMMON_STATE = "common_state/shard_0_1"


def _chunk(weight: Weight) -> ChunkStorageMetadata:
    offsets, sizes = (*weight.index, *(0 for _ in weight.shape)), (*(1 for _ in weight.index), *weight.shape)
    return ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))


class _Planner:
    """The part of torch's planners that its reader and writer call."""

    def __init__(self, resolve: Callable[[Any], Any]) -> None:
        self.resolve_data = self.resolve_tensor = resolve

    def commit_tensor(self, *_: Any) -> None:
        pass


class MegatronReader:
    def __init__(self, folder: Path) -> None:
        self._folder, self._reader = folder, FileSystemReader(folder)
        metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(metadata, is_coordinator=True)
        self._stored: dict[str, Any] = metadata.state_dict_metadata

    def __call__(self, weight: Weight) -> Tensor:
        stored, chunk = self._stored.get(weight.key), _chunk(weight)
        items = create_read_items_for_chunk_list(weight.key, stored, [chunk]) if stored else []
        if stored is None or sum(item.lengths.numel() for item in items) != weight.size:
            raise UserError(
                f"{self._folder} lacks all or part of {next(iter(weight.parts))}, which config.json implies."
            )
        whole = torch.empty(chunk.sizes, dtype=stored.properties.dtype)

        def window(item: Any) -> Tensor:
            return whole[tuple(slice(o, o + n) for o, n in zip(item.dest_offsets, item.lengths, strict=True))]

        planner: Any = _Planner(window)
        try:
            self._reader.read_data(LoadPlan(items), planner).wait()
        except Exception as error:
            raise UserError(f"{self._folder} is damaged: {weight.key} cannot be read ({error}).") from None
        return whole.view(weight.shape)


def write_megatron(folder: Path, model: Architecture, read: Read, dtype_of: Callable[[Weight], torch.dtype]) -> None:
    by_index: dict[MetadataIndex, Weight] = {}
    files: list[list[WriteItem]] = [[WriteItem(MetadataIndex(COMMON_STATE), WriteItemType.BYTE_IO)]]
    for block in blocks(model):
        for group in _groups(block):
            files.append([])
            for weight in group:
                chunk = _chunk(weight)
                size = torch.Size((*(model.layers, model.experts)[: len(weight.index)], *weight.shape))
                index = MetadataIndex(weight.key, chunk.offsets)
                by_index[index] = weight
                data = TensorWriteData(chunk, TensorProperties(dtype=dtype_of(weight)), size)
                files[-1].append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))

    def resolve(item: WriteItem) -> Tensor | io.BytesIO:
        if item.tensor_data is None:
            torch.save([{}], common := io.BytesIO())
            return common
        return read(by_index[item.index]).to(item.tensor_data.properties.dtype).view(item.tensor_data.chunk.sizes)

    # torch's writer keeps a file's tensors until the file ends, so each group is written as if by a rank of its own.
    planner: Any = _Planner(resolve)
    writer, coordinator = (
        FileSystemWriter(folder, per_thread_copy_ahead=0),
        DefaultSavePlanner(flatten_state_dict=False),
    )
    writer.set_up_storage_writer(is_coordinator=True)
    plans, metadata = coordinator.create_global_plan([SavePlan(items) for items in files])
    writer.finish(metadata, [writer.write_data(plan, planner).wait() for plan in writer.prepare_global_plan(plans)])
    backends = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
    (folder / "metadata.json").write_text(json.dumps(backends))


def _groups(block: Sequence[Weight]) -> list[list[Weight]]:
    groups: list[list[Weight]] = [[]]
    size = 0
    for weight in block:
        if groups[-1] and size + weight.size > FILE_ELEMENTS:
            groups.append([])
            size = 0
        groups[-1].append(weight)
        size += weight.size
    return groups
