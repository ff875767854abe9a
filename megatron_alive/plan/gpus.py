"""The GPUs that a plan can be checked against."""

from typing import Literal, get_args

# Each card's nominal size, counted in units of 10^9 bytes, which is a little less than it has.
Gpu = Literal["rtx4090", "a10", "l4", "a100-40gb", "l40s", "a100", "h100", "h20", "h200", "b200"]
GPU_BYTES = {
    name: size * 10**9 for name, size in zip(get_args(Gpu), (24, 24, 24, 40, 48, 80, 80, 96, 141, 180), strict=True)
}
