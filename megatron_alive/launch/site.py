"""Where a run's processes go: the GPUs of this machine, or the nodes of a Slurm job."""

import os
import shutil
import subprocess
from dataclasses import dataclass

from megatron_alive.config.schema import Config
from megatron_alive.errors import UserError


@dataclass(frozen=True)
class Site:
    host: str  # the driver's address
    on_gpu: bool
    # For each trainer node and each server, what to add to its environment:
    trainers: list[dict[str, str]]
    servers: list[dict[str, str]]
    shared_gpus: bool = False
    job: str | None = None  # names a Slurm job's attempt; its agents are started by Slurm, not by the driver
    ends_at: float | None = None

    def transport(self, config: Config) -> str:
        if config.rollout.transport != "auto":
            return config.rollout.transport
        return "nccl" if self.on_gpu and not self.shared_gpus else "files"


def visible_gpus() -> list[str]:
    """Without importing torch, so that the driver takes no GPU memory."""
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(
        ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"], capture_output=True, text=True
    )
    present = listing.stdout.split() if listing.returncode == 0 else []
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return present if chosen is None or not present else [gpu for gpu in chosen.split(",") if gpu not in ("", "-1")]


def server_count(config: Config) -> int:
    return 0 if config.run.replay or config.rollout.urls else config.rollout.servers


def local_site(config: Config, gpus: list[str]) -> Site:
    """The trainer takes the first GPUs and the servers the next, unless they share."""
    ranks, servers, width = config.parallel.processes, server_count(config), config.rollout.tensor
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} | ({} if config.rollout.urls else {"NCCL_SOCKET_IFNAME": "lo"})
    if not gpus:
        if config.rollout.transport == "nccl" and not config.run.replay:
            raise UserError("rollout.transport is nccl, but this machine has no GPU. Use auto or files.")
        cores = len(os.sched_getaffinity(0))
        trainer, server = ({"OMP_NUM_THREADS": str(max(1, cores // max(1, n)))} for n in (ranks, servers * width))
        return Site("127.0.0.1", False, [loopback | trainer], [server] * servers)

    shared = servers > 0 and (config.rollout.shared_gpus or len(gpus) == 1)
    first = 0 if shared else ranks
    if max(ranks, first + servers * width) > len(gpus):
        raise UserError(
            f"This machine has {len(gpus)} GPU(s), but the trainer needs {ranks} (parallel.tensor × pipeline × data) "
            f"and the servers {servers * width} (rollout.servers × tensor). Lower those, set rollout.shared_gpus=true, "
            "or use `alive launch` on a cluster."
        )
    if shared and config.rollout.transport == "nccl":
        raise UserError("rollout.transport is nccl, which cannot join two processes on one GPU. Use auto or files.")
    own = [gpus[:ranks]] + [gpus[first + n * width : first + (n + 1) * width] for n in range(servers)]
    environments = [loopback | {"CUDA_VISIBLE_DEVICES": ",".join(share)} for share in own]
    return Site("127.0.0.1", True, environments[:1], environments[1:], shared)
