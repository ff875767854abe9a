"""Frees a rank's GPU while colocated servers generate, and fills it again for the update.

Memory is taken from under the tensors, and put back under them, so every view that Megatron holds stays valid.
Megatron's own offloading of the optimizer replaces its tensors, and allocates unpinned host memory every time.
On a CPU the memory stays but is filled with NaN, so that using it in the wrong turn fails there too.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate

import torch
from torch import Tensor, UntypedStorage

from megatron_alive.base.progress import note_progress

ALIGNMENT = 64
NAN_BYTE = 0xFF  # repeated, it is a NaN in every floating-point type


class Offloadable:
    """The memory under some tensors, which leaves the GPU and comes back as one."""

    def __init__(self, storages: Sequence[UntypedStorage], on_gpu: bool, keeps_values: bool) -> None:
        self._storages = storages
        self._sizes = [storage.nbytes() for storage in storages]
        self._on_gpu = on_gpu
        self._keeps_values = keeps_values
        self._host_copies: dict[int, Tensor] = {}  # by a storage's id, from the first offload on
        self._is_offloaded = False
        self.nbytes = sum(self._sizes)

    def offload(self) -> None:
        if self._is_offloaded or not self._storages:
            return
        if self._keeps_values:
            self._host_copies = self._host_copies or self._allocate_host_copies()
            for storage in self._storages:
                self._host_copies[id(storage)].copy_(_as_bytes(storage), non_blocking=True)
                note_progress()
        if self._on_gpu:
            torch.cuda.synchronize()
            for storage in self._storages:
                storage.resize_(0)
        else:
            for storage in self._storages:
                _as_bytes(storage).fill_(NAN_BYTE)
        self._is_offloaded = True

    def reload(self) -> None:
        if not self._is_offloaded:
            return
        for storage, size in zip(self._storages, self._sizes, strict=True):
            if self._on_gpu:
                storage.resize_(size)
            if self._keeps_values:
                _as_bytes(storage).copy_(self._host_copies[id(storage)], non_blocking=True)
            note_progress()
        self._is_offloaded = False

    def readable(self, tensor: Tensor) -> Tensor:
        """Returns the tensor's copy on the host if it is among these and they are offloaded, or else the tensor."""
        copy = self._host_copies.get(id(tensor.untyped_storage()))
        if copy is None or not self._is_offloaded:
            return tensor
        whole = copy.view(tensor.dtype)
        return whole.as_strided(tensor.shape, tensor.stride(), whole.storage_offset() + tensor.storage_offset())

    def _allocate_host_copies(self) -> dict[int, Tensor]:
        """Pins one block of the exact size. torch's allocator of pinned memory rounds up to a power of two."""
        *starts, end = accumulate((math.ceil(size / ALIGNMENT) * ALIGNMENT for size in self._sizes), initial=0)
        block = torch.empty(end, dtype=torch.uint8)
        if self._on_gpu:
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(block.data_ptr(), end, 0))
        places = zip(self._storages, starts, self._sizes, strict=True)
        return {id(storage): block[start : start + size] for storage, start, size in places}


class Offloading:
    """All that a rank can move out of the servers' way."""

    def __init__(
        self, weights: Iterable[Tensor], gradients: Iterable[Tensor], optimizer: Iterable[Tensor], on_gpu: bool
    ) -> None:
        seen: set[int] = set()  # Float32 weights are their own master weights.

        def storages(tensors: Iterable[Tensor]) -> list[UntypedStorage]:
            distinct = {id(storage): storage for storage in map(Tensor.untyped_storage, tensors)}
            new = [storage for key, storage in distinct.items() if key not in seen]
            seen.update(distinct)
            return new

        self._on_gpu = on_gpu
        self.weights = Offloadable(storages(weights), on_gpu, keeps_values=True)
        self._gradients = Offloadable(storages(gradients), on_gpu, keeps_values=False)  # Each update zeroes them.
        self._optimizer = Offloadable(storages(optimizer), on_gpu, keeps_values=True)

    def offload(self, keep_weights: bool) -> None:
        """Leaves at most the weights on the GPU, and returns when other processes can have the rest."""
        self._gradients.offload()
        self._optimizer.offload()
        if keep_weights:
            self.weights.reload()
        else:
            self.weights.offload()
        if self._on_gpu:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def reload(self) -> None:
        for part in (self.weights, self._gradients, self._optimizer):
            part.reload()
        if self._on_gpu:
            torch.cuda.synchronize()

    def readable(self, tensor: Tensor) -> Tensor:
        """Returns a weight's or the optimizer's values, wherever they are. So a save needs no turn on the GPU."""
        return self._optimizer.readable(self.weights.readable(tensor))


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
