"""Copies a micro-batch's arrays to the device."""

import numpy as np
import torch
from torch import Tensor


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Goes through pinned memory, so that the host need not wait for the GPU to finish its earlier work."""
    source = torch.from_numpy(values)
    staged = torch.empty_like(source, pin_memory=device.type == "cuda").copy_(source)
    return staged.to(device, non_blocking=True)
