"""The server's end of a weight sync without NCCL: engines that read each bucket from a file, or from a rank's memory.

vLLM's own engine for the latter unpickles what arrives by HTTP.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from safetensors.torch import load_file
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.model_executor.model_loader.reload.direct import reloads_directly

from megatron_alive.rollout.vllm_plugin.shared_buffer import Handle, device_name, finish_copies, open_buffer


@dataclass
class Expected(WeightTransferInitInfo):
    names: list[str]
    buffers: dict[str, Handle] = field(default_factory=dict)  # by the name of their device


@dataclass
class FileBucket(WeightTransferUpdateInfo):
    path: str


@dataclass
class BufferBucket(WeightTransferUpdateInfo):
    """Lists the tensors that lie one after another in the buffer."""

    names: list[str]
    dtype_names: list[str]
    shapes: list[list[int]]


class _BucketEngine(WeightTransferEngine):
    """Refuses to finish an update that lacks a tensor."""

    init_info_cls = Expected

    def init_transfer_engine(self, init_info: Expected) -> None:
        self._expected = init_info.names

    def start_weight_update(self) -> None:
        self._missing = set(self._expected)
        start_reload(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        # The inherited one also waits for an accelerator, and fails where there is none.
        self.receive_weights(self.parse_update_info(update_info))
        finish_copies(self.device)

    def finish_weight_update(self) -> None:
        if self._missing:
            raise ValueError(
                f"The update is incomplete: it lacks {len(self._missing)} tensors, such as {min(self._missing)}."
            )
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        pass

    def _load(self, tensors: Mapping[str, torch.Tensor]) -> None:
        # When vLLM reloads layer by layer, as for FP8, it keeps a tensor until after its bucket is gone.
        is_kept = not reloads_directly(self.model)
        self.model.load_weights((name, tensor.to(self.device, copy=is_kept)) for name, tensor in tensors.items())
        self._missing -= tensors.keys()


class FileEngine(_BucketEngine):
    update_info_cls = FileBucket

    def receive_weights(self, update_info: FileBucket) -> None:
        self._load(load_file(update_info.path))


class IpcEngine(_BucketEngine):
    update_info_cls = BufferBucket

    def init_transfer_engine(self, init_info: Expected) -> None:
        super().init_transfer_engine(init_info)
        own = device_name(self.device)
        if own not in init_info.buffers:
            raise ValueError(f"No rank of the trainer is on this worker's device, {own}.")
        self._buffer = open_buffer(init_info.buffers[own], self.device)

    def receive_weights(self, update_info: BufferBucket) -> None:
        tensors, start = {}, 0
        for name, dtype_name, shape in zip(update_info.names, update_info.dtype_names, update_info.shapes, strict=True):
            dtype = getattr(torch, dtype_name)
            end = start + torch.Size(shape).numel() * dtype.itemsize
            tensors[name] = self._buffer[start:end].view(dtype).view(shape)
            start = end
        self._load(tensors)
