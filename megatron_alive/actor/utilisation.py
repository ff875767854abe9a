"""The two sides of FLOPs utilisation: what an update needs, and what a device can do."""

import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

import numpy as np

from megatron_alive.actor.packing import Row
from megatron_alive.config.gpus import CARDS, standard_name
from megatron_alive.models.architecture import Architecture
from megatron_alive.models.table import count_parameters

# A multiplication and an addition, in the forward pass and for each of two gradients.
FLOPS_PER_PRODUCT = 6


def needed_flops(rows: Iterable[Row], architecture: Architecture) -> int:
    """Counts the products of one forward and one backward pass. A shared prefix counts once, and recomputation not."""
    value_size = architecture.features.latent.value_size if architecture.features.latent else architecture.head_size
    per_key = architecture.layers * architecture.heads * (architecture.head_size + value_size)
    products = 0
    for row in rows:
        products += len(row.tokens) * _layer_weights(architecture)
        products += int((row.positions + 1).sum(dtype=np.int64)) * per_key
        products += len(row.labels) * architecture.vocabulary * architecture.hidden_size
    return FLOPS_PER_PRODUCT * products


@cache
def _layer_weights(architecture: Architecture) -> int:
    vocabularies = 1 if architecture.tied else 2
    active = count_parameters(architecture, architecture.active_experts)
    return active - vocabularies * architecture.vocabulary * architecture.hidden_size


def peak_flops(gpu_name: str, device: str, dtype: str) -> float:
    """Returns a known GPU's rate by its data sheet. For any other device, it times a matrix product."""
    with suppress(ValueError, KeyError):
        card = CARDS[standard_name(gpu_name)]
        return 1e12 * (card.fp32_tflops if dtype == "float32" else card.bf16_tflops)
    import torch  # The driver counts FLOPs without it.

    size = 8192 if device.startswith("cuda") else 256
    matrix = torch.ones(size, size, device=device, dtype=getattr(torch, dtype))
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
