"""Imported by a vLLM worker on a CPU. It gives vLLM's NCCL engine the CPU for a device, and streams that do nothing."""

import torch
from vllm.distributed.device_communicators import pynccl
from vllm.distributed.weight_transfer import nccl_engine

from megatron_alive.actor.patches.cpu import Inert, Overlay, give_torch, torch_without_cuda

overlay = torch_without_cuda("cpu")
vars(overlay)["accelerator"] = Overlay(
    torch.accelerator, current_device_index=lambda: "cpu", synchronize=Inert, empty_cache=Inert
)
give_torch(overlay, nccl_engine.__package__)
pynccl.current_stream = Inert


class Nothing:
    """For vLLM's --worker-extension-cls, which is how this module gets imported."""
