"""A server's worker whose cache does not fit beside the trainer's weights. See `memory.show_weights`."""

import os
from pathlib import Path

import torch

from megatron_alive.rollout.vllm_plugin.cpu_worker import SleepingCpuWorker


class CrowdedWorker(SleepingCpuWorker):
    def wake_up(self, tags=None):
        if "kv_cache" in tags and Path(os.environ["WEIGHTS_MARKER"]).exists():
            raise torch.OutOfMemoryError("CUDA Error: out of memory")
        super().wake_up(tags)
