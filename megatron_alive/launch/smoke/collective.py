"""Times an all-reduce over all of a job's devices. Each node runs this, and starts a process for each of its GPUs."""

import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_alive.base.atomic import write_atomically

MEGABYTES = {"cuda": 256, "cpu": 16}
REPEATS = 5
TIMEOUT = timedelta(minutes=3)


def measure(folder: Path, rank: int, world: int, gpu: int | None) -> dict[str, float | str]:
    """Returns the bus bandwidth in bytes a second, as NCCL's own tests define it, and whether the sums were right."""
    on_gpu = gpu is not None
    device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
    if on_gpu:
        torch.cuda.set_device(device)
    store = dist.FileStore(str(folder / "collective-store"), world)
    dist.init_process_group("nccl" if on_gpu else "gloo", store=store, rank=rank, world_size=world, timeout=TIMEOUT)

    values = torch.full((MEGABYTES["cuda" if on_gpu else "cpu"] * 2**18,), rank + 1.0, device=device)
    dist.all_reduce(values)  # The first call also connects the ranks.
    wrong = (values != world * (world + 1) / 2).sum()
    dist.all_reduce(wrong)
    wrong_sums = wrong.item()
    start = time.perf_counter()
    for _ in range(REPEATS):
        dist.all_reduce(values)
    values[0].item()  # waits for the device
    seconds = (time.perf_counter() - start) / REPEATS
    return {
        "devices": world,
        "device": torch.cuda.get_device_properties(device).name if on_gpu else "CPU",
        "gpu_bytes": torch.cuda.get_device_properties(device).total_memory if on_gpu else 0,
        "wrong_sums": wrong_sums,
        "bandwidth": values.nbytes / seconds * 2 * (world - 1) / world,
    }


def take_part(local_rank: int, result: Path, nodes: int, gpus: int) -> None:
    """`gpus` is the number on each node. A node without any has one process."""
    per_node = max(1, gpus)
    rank = int(os.environ["NODE_RANK"]) * per_node + local_rank
    found = measure(result.parent, rank, nodes * per_node, local_rank if gpus else None)
    if rank == 0:
        write_atomically(result, json.dumps(found).encode())
    time.sleep(TIMEOUT.total_seconds())  # The driver ends this process, and takes any earlier end for a failure.


if __name__ == "__main__":
    result, nodes, gpus = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    if gpus > 1:
        torch.multiprocessing.spawn(take_part, (result, nodes, gpus), nprocs=gpus)
    else:
        take_part(0, result, nodes, gpus)
