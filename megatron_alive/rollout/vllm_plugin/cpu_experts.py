"""Expert parallelism for a server on a CPU, whose MoE kernels are not told which experts a worker holds."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUExpertsFp8, CPUUnquantizedExperts


def skip_other_workers_experts() -> None:
    """The kernels would index a worker's own experts by their numbers in the whole model."""
    for kind in (CPUUnquantizedExperts, CPUExpertsFp8):
        _renumber_experts(kind)


def _renumber_experts(kind: Any) -> None:
    apply = kind.apply

    def apply_own(experts: Any, *, topk_weights: Tensor, topk_ids: Tensor, **options: Any) -> None:
        if (own_numbers := options["expert_map"]) is not None:  # -1 for another worker's
            topk_ids = own_numbers[topk_ids].to(topk_ids.dtype)
            topk_weights, topk_ids = topk_weights * (topk_ids >= 0), topk_ids.clamp(min=0)
        apply(experts, topk_weights=topk_weights, topk_ids=topk_ids, **options)

    kind.apply = apply_own
