"""The command line and environment of the torchrun that starts one node's ranks."""

import os
import sys
from pathlib import Path

from megatron_alive.actor.settings import ActorSettings
from megatron_alive.process.agent import HOST, ProcessSpec
from megatron_alive.process.machine import precision_environment
from megatron_alive.process.placement import Sharing

RANK_MODULE = "megatron_alive.actor"
ALLOCATOR_SETTINGS = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"


def torchrun_spec(
    settings: ActorSettings, nodes: int, sharing: Sharing, rendezvous: Path, driver: tuple[str, int]
) -> ProcessSpec:
    """Returns how to start one node's ranks. Nodes meet through the file `rendezvous`, then connect to `driver`."""
    options = {
        "nnodes": nodes,
        "nproc-per-node": settings.parallel.processes // nodes,
        # Through a file, because torchrun's TCP store listens on every address and takes no key.
        "rdzv-backend": "c10d",
        "rdzv-conf": "store_type=file",
        "rdzv-endpoint": rendezvous,
        "signals-to-handle": "SIGQUIT",  # SIGTERM is left to the driver, which has the ranks save first.
    }
    host, port = driver
    arguments = [f"--{name}={value}" for name, value in options.items()] + ["--local-addr", HOST]
    command = [sys.executable, "-m", "torch.distributed.run", *arguments, "-m", RANK_MODULE, host, str(port)]
    environment = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "PYTHONUNBUFFERED": "1"}
    if sharing.on_gpu:
        environment["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
        environment |= precision_environment(settings.dtype)
    # Otherwise rows of every size fragment the allocator's blocks, and a small tensor keeps a large one from servers.
    if sharing.on_gpu and not any(name in os.environ for name in ALLOCATOR_SETTINGS):
        environment["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    if not settings.compiles(sharing.on_gpu):  # Megatron would compile functions of its own.
        environment["TORCHDYNAMO_DISABLE"] = "1"
    return ProcessSpec(command, environment)
