"""What Megatron's optimizer lacks without Transformer Engine, or before its first step."""

import torch
from megatron.core.optimizer import clip_grads
from megatron.core.utils import local_multi_tensor_scale
from torch import Tensor

MOMENTS = ("exp_avg", "exp_avg_sq")


def clip_in_place() -> None:
    if clip_grads.multi_tensor_scale_impl is local_multi_tensor_scale:
        clip_grads.multi_tensor_scale_impl = _scale_in_place


def _scale_in_place(_chunk_size: int, _overflow: Tensor, sources_and_targets: list[list[Tensor]], scale: float) -> None:
    """Clips gradients. Megatron's stand-in for Transformer Engine's kernel would copy each of them twice."""
    gradients, _the_same = sources_and_targets
    torch._foreach_mul_(gradients, scale)


def create_state(adam: torch.optim.Optimizer) -> None:
    """Allocates Adam's state now, so that a checkpoint can be loaded into it. Adam would wait for its first step."""
    for group in adam.param_groups:
        for master in group["params"]:
            adam.state[master] = {name: torch.zeros_like(master) for name in MOMENTS}
        if isinstance(adam, torch.optim.AdamW):
            # torch's default makes ten passes over each tensor on a CPU, and takes 4 more bytes a parameter on a GPU.
            group["fused"] = True
            for master in group["params"]:
                adam.state[master]["step"] = torch.zeros((), device=master.device)
