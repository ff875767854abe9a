"""The commands that a rank carries out for the driver."""

import os
import resource
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

from megatron_alive.actor.colocation.shared_buckets import SharedBuckets
from megatron_alive.actor.kernels import choose_kernels
from megatron_alive.actor.memory import ServersNeed, forget_peak, memory_use
from megatron_alive.actor.messages import MemoryUse, RankInfo, RankUpdate, Recomputation, Update
from megatron_alive.actor.packing import Row
from megatron_alive.actor.patches.cpu import adapt_megatron, torch_without_cuda
from megatron_alive.actor.patches.leftovers import drop_leftovers
from megatron_alive.actor.saving import load_checkpoint, save_checkpoint
from megatron_alive.actor.settings import ActorSettings
from megatron_alive.actor.trainer import Trainer
from megatron_alive.actor.utilisation import peak_flops
from megatron_alive.base.disk import explaining_a_full_disk
from megatron_alive.base.errors import UserError
from megatron_alive.checkpoint.formats import open_weights
from megatron_alive.checkpoint.hf_writer import write_hf, write_peft
from megatron_alive.checkpoint.manifest import checksum, weight_files
from megatron_alive.config.schema import ParallelConfig
from megatron_alive.models.architecture import read_architecture
from megatron_alive.models.table import served_shapes
from megatron_alive.models.tensors import buckets, served_tensors, stored_tensors
from megatron_alive.objective.samples import Logprobs
from megatron_alive.rollout.publish import Publisher
from megatron_alive.rollout.request import Destination

# Other ranks wait inside a collective while rank 0 writes a shard or a server takes a bucket.
COLLECTIVE_MINUTES = 30


def form_groups(parallel: ParallelConfig) -> None:
    """Forms Megatron's process groups, within torch's default one."""
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=parallel.tensor,
        pipeline_model_parallel_size=parallel.pipeline,
        expert_model_parallel_size=parallel.expert,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=COLLECTIVE_MINUTES,
        create_gloo_process_groups=False,  # Only Megatron's own way of saving the optimizer needs them.
    )
    model_parallel_cuda_manual_seed(0)  # Megatron wants its generators set, though nothing here is random.


def _init_distributed(backend: str, rendezvous: Path) -> None:
    world_size, timeout = int(os.environ["WORLD_SIZE"]), timedelta(minutes=COLLECTIVE_MINUTES)
    store = dist.FileStore(str(rendezvous), world_size)  # torch's TCP store would listen on every address.
    store.set_timeout(timeout)  # NCCL's ranks wait in it for each other whenever they first use a group.
    dist.init_process_group(backend, store=store, rank=int(os.environ["RANK"]), world_size=world_size, timeout=timeout)


@contextmanager
def _drained(stream: Iterator[object]) -> Iterator[None]:
    """Afterwards runs a stream of weights to its end, and keeps none. Every rank must take part in all its transfers.

    That holds also if rank 0 gives up early. The others wait to send it their shards, and could not save.
    """
    try:
        yield
    finally:
        deque(stream, maxlen=0)


class Worker:
    """Its public methods are the driver's commands. Every rank gets each command."""

    def __init__(self, stop_requested: threading.Event) -> None:
        self._stop_requested = stop_requested

    def start(self, settings: ActorSettings, model_folder: Path, rendezvous: Path) -> RankInfo:
        """Joins the other ranks, and loads the model."""
        self._on_gpu = on_gpu = torch.cuda.is_available()
        if settings.optimizer.offload and not on_gpu:
            raise UserError("optimizer.offload needs a GPU: without one the optimizer is in host memory already.")
        self._kernels = kernels = choose_kernels(settings, on_gpu)
        kernels.activate()
        if on_gpu:
            self._device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(self._device)
            _init_distributed("nccl", rendezvous)
        else:
            self._device = torch.device("cpu")
            _init_distributed("gloo", rendezvous)
            adapt_megatron(torch_without_cuda("cpu"))
        form_groups(settings.parallel)
        # Ranks wait in this group while the servers work. A waiting NCCL kernel would take the GPU's time from them.
        timeout = timedelta(minutes=COLLECTIVE_MINUTES)
        self._on_host = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))

        self._dtype = settings.dtype
        self._lora = settings.lora
        self._model_folder = model_folder
        architecture = read_architecture(model_folder)
        self._trainer = Trainer(settings, architecture, open_weights(model_folder), kernels, self._device)
        self._offloading = self._trainer.offloading(on_gpu)
        self._servers_need = ServersNeed()
        self._shared_buckets: SharedBuckets | None = None
        self._publisher = Publisher(served_shapes(architecture), self._device, self._stop_requested)
        description = f"{kernels}, {self._trainer.optimizer.name}, on {'GPUs' if on_gpu else 'the CPU'}"
        gpu_name, gpu_bytes = "", 0
        if on_gpu:
            gpu_name = torch.cuda.get_device_properties(self._device).name
            gpu_bytes = memory_use().room
        peak = peak_flops(gpu_name, str(self._device), settings.dtype)
        allocated = self._trainer.allocated_bytes()
        return RankInfo(parallel_state.get_data_parallel_rank(), description, allocated, gpu_bytes, peak, gpu_name)

    def set_recomputation(self, by_stage: list[Recomputation]) -> None:
        self._trainer.set_recomputation(by_stage[parallel_state.get_pipeline_model_parallel_rank()])
        if self._on_gpu:
            forget_peak()

    def rehearse(self, update: Update) -> None:
        self._trainer.rehearse(update)

    def memory_use(self) -> MemoryUse:
        return memory_use()

    def step(self, updates: list[Update], learning_rate: float, profiles: Path | None) -> list[RankUpdate]:
        if profiles is None:
            return self._trainer.step(updates, learning_rate)
        with torch.profiler.profile() as profile:
            results = self._trainer.step(updates, learning_rate)
        with explaining_a_full_disk("The profile was not written", profiles):
            profiles.mkdir(parents=True, exist_ok=True)
            profile.export_chrome_trace(str(profiles / f"rank_{dist.get_rank()}.json.gz"))
        return results

    def largest_weight(self) -> float:
        return self._trainer.largest_weight()

    def slow_logprobs(self, rows: list[Row]) -> list[Logprobs]:
        return self._trainer.slow_logprobs(rows)

    def publish(self, destination: Destination, version: str) -> dict[str, str]:
        shards, handles = self._trainer.shards, {}
        if destination.transport == "ipc":
            bucket_bytes = destination.bucket_bytes
            self._shared_buckets = self._shared_buckets or SharedBuckets(shards, bucket_bytes, self._on_host)
            stream, handles = self._shared_buckets.stream(), self._shared_buckets.handles
        else:
            stream = buckets(served_tensors(shards.architecture, shards.stream()), destination.bucket_bytes)
        with _drained(stream):
            return self._publisher.publish(stream, destination, version, handles) if dist.get_rank() == 0 else {}

    def offload(self, keep_weights: bool) -> None:
        drop_leftovers(self._trainer.gpt, self._kernels)
        self._offloading.offload(keep_weights)

    def make_room(self, servers_share: float) -> bool:
        if not self._on_gpu:  # There the weights always go, so that a use in the wrong turn fails.
            self.offload(keep_weights=False)
            return False
        self.offload(keep_weights=True)
        keep_weights = self._servers_need.is_met(servers_share)
        self.offload(keep_weights)
        self._servers_need.start_turn()
        return keep_weights

    def measure_servers(self) -> None:
        if self._on_gpu:
            self._servers_need.end_turn()

    def reload(self) -> None:
        self._offloading.reload()

    def export(self, folder: Path, assets: Path | None) -> None:
        tensors = stored_tensors(self._trainer.architecture, self._trainer.shards.stream())
        with _drained(tensors), explaining_a_full_disk("The model was not exported", folder):
            if dist.get_rank() == 0:
                write_hf(folder, tensors, assets or self._model_folder, self._dtype)

    def export_adapter(self, folder: Path, base: str) -> None:
        assert self._lora
        stacks = self._trainer.saved_shards.stream()
        with _drained(stacks), explaining_a_full_disk("The adapter was not exported", folder):
            if dist.get_rank() == 0:
                write_peft(folder, self._trainer.architecture, stacks, self._lora, base)

    def save(self, folder: Path, with_optimizer: bool) -> int:
        shards, optimizer = self._trainer.saved_shards, self._trainer.optimizer
        with explaining_a_full_disk("The checkpoint was not saved", folder):
            save_checkpoint(folder, shards, optimizer, with_optimizer, self._offloading.readable, self._on_host)
        return optimizer.updates

    def load(self, folder: Path, updates: int | None) -> None:
        load_checkpoint(folder, self._trainer.saved_shards, self._trainer.optimizer, updates)

    def checksums(self, folder: Path) -> dict[str, int]:
        """Returns the checksums of those of a checkpoint's files that fall to this rank."""
        own_files = weight_files(folder)[dist.get_rank() :: dist.get_world_size()]
        return {path.name: checksum(path) for path in own_files}

    def peak_bytes(self) -> int:
        if self._on_gpu:
            return torch.cuda.max_memory_reserved()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts it in KiB.
