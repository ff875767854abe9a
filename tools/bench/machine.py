"""The device that is measured, and the fastest that it multiplies matrices."""

import os
import re
from functools import cache
from pathlib import Path

import torch

from megatron_alive.actor import utilisation
from megatron_alive.base import cpu_products
from megatron_alive.process.machine import HUGE_PAGES, visible_gpus
from tools.bench.figures import timed

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
PRECISION = "bfloat16" if ON_GPU else "float32"
DTYPE = getattr(torch, PRECISION)
# Both sides get one GPU, or else the same settings for the CPU.
ENVIRONMENT = {"HF_HUB_DISABLE_TELEMETRY": "1"} | (
    {"CUDA_VISIBLE_DEVICES": visible_gpus()[0]} if ON_GPU else HUGE_PAGES
)

# On some CPUs we multiply faster than torch does by itself. A peer gets those products too, so that a ratio says what
# may hold on other devices. Where it is cheap, the peer is also measured as it is installed.
PEER_PRODUCTS = {"ours": ""} | ({"stock": ", as installed"} if cpu_products.mkl_is_slow() and not ON_GPU else {})


def choose_products(kind: str) -> None:
    """Call it first in a peer's process, where our plugin of vLLM would otherwise choose."""
    if kind == "stock":
        cpu_products.mkl_is_slow = lambda: False


def wait() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


@cache
def peak_flops() -> float:
    """A GPU's by its data sheet. A CPU's is the best of many square products, measured once for all measures."""
    if ON_GPU:
        return utilisation.peak_flops(torch.cuda.get_device_name(), DEVICE, PRECISION)
    if "BENCH_PEAK" in os.environ:
        return float(os.environ["BENCH_PEAK"])

    cpu_products.use_faster_products()

    def rate(size: int) -> float:
        a, b = torch.randn(2, size, size, device=DEVICE, dtype=DTYPE)
        return 2 * size**3 / min(timed(lambda: a @ b) for _ in range(8))

    return max(map(rate, (768, 1024, 1536, 2048)))


def describe() -> str:
    if ON_GPU:
        return f"GPU: {torch.cuda.get_device_name()}, {PRECISION}"
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = f"{torch.get_num_threads()} thread(s) on {len(os.sched_getaffinity(0))} core(s)"
    return f"CPU, no GPU: {named[1] if named else 'unnamed'}, {cores}, {PRECISION}"
