"""A buffer that a rank fills and a server's worker reads, named by a handle that is plain JSON.

On a GPU it is CUDA's interprocess memory, which only processes on that GPU can open. On a CPU it is an anonymous file
in memory. Both ends are here, so that they cannot drift apart.
"""

import mmap
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor

Handle = dict[str, Any]


def device_name(device: torch.device) -> str:
    """Names a device alike in every process, whichever GPUs that can see."""
    if device.type == "cuda":
        return str(torch.cuda.get_device_properties(device).uuid)
    return socket.gethostname()


def create_buffer(size: int, device: torch.device) -> tuple[Tensor, Handle]:
    """Returns so many bytes, and their handle. They must be kept for as long as this process lives."""
    if device.type != "cuda":
        descriptor = os.memfd_create("alive-weights")
        os.ftruncate(descriptor, size)
        return _map(descriptor), {"path": f"/proc/{os.getpid()}/fd/{descriptor}"}
    with _without_expandable_segments():
        buffer = torch.empty(size, dtype=torch.uint8, device=device)
    _, memory, size, offset, counter, counter_offset, event, has_event = buffer.untyped_storage()._share_cuda_()
    return buffer, {
        "memory": memory.hex(),
        "size": size,
        "offset": offset,
        "counter": counter.hex(),
        "counter_offset": counter_offset,
        "event": event.hex(),
        "has_event": has_event,
    }


@contextmanager
def _without_expandable_segments() -> Iterator[None]:
    """Another process opens an expandable segment by taking a descriptor from ours, which needs the right to ptrace."""
    settings = torch._C._accelerator_getAllocatorSettings()
    # torch resets most options that it is not given, and takes the last value of one that it is given twice.
    torch._C._accelerator_setAllocatorSettings(f"{settings},expandable_segments:False".lstrip(","))
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)


def open_buffer(handle: Handle, device: torch.device) -> Tensor:
    """Returns the bytes that another process on this device has created."""
    if device.type != "cuda":
        with Path(handle["path"]).open("r+b") as file:
            return _map(file.fileno())
    return rebuild_cuda_tensor(
        tensor_cls=Tensor,
        tensor_size=(handle["size"],),
        tensor_stride=(1,),
        tensor_offset=0,
        storage_cls=torch.UntypedStorage,
        dtype=torch.uint8,
        storage_device=device.index,
        storage_handle=bytes.fromhex(handle["memory"]),
        storage_size_bytes=handle["size"],
        storage_offset_bytes=handle["offset"],
        requires_grad=False,
        ref_counter_handle=bytes.fromhex(handle["counter"]),
        ref_counter_offset=handle["counter_offset"],
        event_handle=bytes.fromhex(handle["event"]),
        event_sync_required=handle["has_event"],
    )


def finish_copies(device: torch.device) -> None:
    """Waits for this process's work on the buffer. Streams order nothing between processes."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _map(descriptor: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)
