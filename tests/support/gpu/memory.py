"""The memory of the simulated GPU. A rank calls one of these functions before it starts."""

import gc
import os
import weakref
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

FULL = "CUDA out of memory. Tried to allocate 2.00 GiB."


def _cuda():
    from megatron_alive.actor import worker

    return worker.torch.cuda


def list_live_tensors():
    """Adds the command `live_tensors`, for the bytes and shape of all that is on the GPU but the weights and bucket."""
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    from megatron_alive.actor.worker import Worker

    pinned = set()
    _cuda().cudart = lambda: type("", (), {"cudaHostRegister": lambda address, *_: pinned.add(address) or 0})

    def live_tensors(worker):
        gpt = worker._trainer.gpt
        on_host = get_cuda_rng_tracker().get_states().values()  # as CUDA's are
        expected = [*gpt.parameters(), *gpt.buffers(), worker._shared_buckets._buffer, *on_host]
        ignored = pinned | {tensor.untyped_storage().data_ptr() for tensor in expected}
        tensors = [found for found in gc.get_objects() if issubclass(type(found), torch.Tensor)]
        storages = [(tensor.untyped_storage(), tuple(tensor.shape)) for tensor in tensors]
        return [(own.nbytes(), shape) for own, shape in storages if own.nbytes() and own.data_ptr() not in ignored]

    Worker.live_tensors = live_tensors


class _Allocator(TorchDispatchMode):
    """Counts the bytes under every tensor that torch makes."""

    def __init__(self, capacity):
        super().__init__()
        self.capacity, self.sizes, self.held, self.peak = capacity, {}, 0, 0

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and id(storage := tensor.untyped_storage()) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.held += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self.held)
        if self.held > self.capacity:
            raise torch.OutOfMemoryError(FULL)
        return result

    def _free(self, key):
        self.held -= self.sizes.pop(key)


def limit(capacity):
    """Gives the GPU so many bytes, and adds the command `resize`, as if another process took or left some."""
    from megatron_alive.actor.worker import Worker

    allocator = _Allocator(capacity).__enter__()
    vars(_cuda()).update(
        mem_get_info=lambda: (allocator.capacity - allocator.held, allocator.capacity),
        memory_reserved=lambda: allocator.held,
        max_memory_allocated=lambda: allocator.peak,
        reset_peak_memory_stats=lambda: setattr(allocator, "peak", allocator.held),
    )
    Worker.resize = lambda _, capacity: setattr(allocator, "capacity", capacity)


def run_out(layers_that_fit, rank=1):
    """Has one rank run out in its last layer. It lives on, so its peer is left in a collective, as under NCCL.

    `layers_that_fit` says, by the number of updates made so far, how many layers it can keep. A rehearsal comes at 0.
    """
    from megatron_alive.actor.trainer import Trainer

    run_rows = Trainer.run_rows

    def fail(*_):
        raise torch.OutOfMemoryError(FULL)

    def run_rows_or_fail(trainer, batches, loss, forward_only):
        layers = trainer.gpt.decoder.layers
        kept = len(layers) - (trainer.gpt.config.recompute_num_layers or 0)
        if kept > layers_that_fit.get(trainer.optimizer.updates, kept) and not forward_only:
            layers[-1].register_forward_pre_hook(fail)
        run_rows(trainer, batches, loss, forward_only)

    if os.environ["RANK"] == str(rank):
        Trainer.run_rows = run_rows_or_fail


def run_out_in_rows_over(tokens, after_updates):
    """Has rank 1 run out in any longer row. It works on the plain CPU too."""
    from megatron_alive.actor.trainer import Trainer

    update = Trainer._update

    def update_or_fail(trainer, batches, own, learning_rate):
        if trainer.optimizer.updates >= after_updates and max(len(row.tokens) for row in own.rows) > tokens:
            raise torch.OutOfMemoryError
        return update(trainer, batches, own, learning_rate)

    if os.environ["RANK"] == "1":
        Trainer._update = update_or_fail


def show_weights(marker):
    """Keeps the file `marker` for as long as the rank's weights are on the GPU, which a crowded server looks at."""
    from megatron_alive.actor.worker import Worker

    offload = Worker.offload

    def offload_and_show(worker, keep_weights):
        offload(worker, keep_weights)
        Path(marker).touch() if keep_weights else Path(marker).unlink(missing_ok=True)

    Worker.offload = offload_and_show
