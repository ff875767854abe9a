"""The commands that a rank carries out for the driver."""

import os
import resource
from collections import deque
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

from megatron_alive.actor.cpu import adapt_megatron
from megatron_alive.actor.messages import RankInfo, RankUpdate, Update
from megatron_alive.actor.trainer import Trainer
from megatron_alive.checkpoint.hf_writer import write_hf
from megatron_alive.checkpoint.manifest import checksum, weight_files
from megatron_alive.checkpoint.table import hf_shapes
from megatron_alive.config.schema import Config
from megatron_alive.rollout.publish import Publisher
from megatron_alive.rollout.request import Destination

# Other ranks wait inside a collective while rank 0 writes a shard or a server takes a bucket.
COLLECTIVE_MINUTES = 30


class Worker:
    """Its public methods are the driver's commands. Every rank gets each command."""

    def start(self, config: Config, model_folder: Path, rendezvous: Path) -> RankInfo:
        on_gpu = torch.cuda.is_available()
        self._device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
        if on_gpu:
            torch.cuda.set_device(self._device)
        rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        # A file, because torch's TCP store would listen on every address.
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=dist.FileStore(str(rendezvous), world),
            rank=rank,
            world_size=world,
            timeout=timedelta(minutes=COLLECTIVE_MINUTES),
        )
        adapt_megatron()
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=config.parallel.tensor,
            pipeline_model_parallel_size=config.parallel.pipeline,
            expert_model_parallel_size=config.parallel.expert,
            expert_tensor_parallel_size=1,
            distributed_timeout_minutes=COLLECTIVE_MINUTES,
        )
        model_parallel_cuda_manual_seed(0)  # Megatron wants its generators set, though nothing here is random.
        self._config, self._model_folder = config, model_folder
        self._trainer = trainer = Trainer(config, model_folder, self._device)
        self._publisher = Publisher(hf_shapes(trainer.architecture), self._device)
        kernels = f"{trainer.kernels}, {trainer.optimizer.name}, on {'GPUs' if on_gpu else 'the CPU'}"
        return RankInfo(parallel_state.get_data_parallel_rank(), kernels, trainer.allocated_bytes())

    def step(self, updates: list[Update], rate: float) -> list[RankUpdate]:
        return self._trainer.step(updates, rate)

    def publish(self, destination: Destination, version: str) -> dict[str, str]:
        tensors = self._trainer.shards.stream()
        failures = self._publisher.publish(tensors, destination, version) if dist.get_rank() == 0 else {}
        deque(tensors, maxlen=0)
        return failures

    def export(self, folder: Path) -> None:
        tensors = self._trainer.shards.stream()
        if dist.get_rank() == 0:
            write_hf(folder, tensors, self._model_folder, self._config.model.dtype)
        deque(tensors, maxlen=0)

    def save(self, folder: Path, with_optimizer: bool) -> int:
        self._trainer.save(folder, with_optimizer)
        return self._trainer.optimizer.updates

    def load(self, folder: Path, updates: int | None) -> None:
        self._trainer.load(folder, updates)

    def checksums(self, folder: Path) -> dict[str, int]:
        """Of this rank's share of a checkpoint's files."""
        return {path.name: checksum(path) for path in weight_files(folder)[dist.get_rank() :: dist.get_world_size()]}

    def peak_bytes(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_reserved()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
