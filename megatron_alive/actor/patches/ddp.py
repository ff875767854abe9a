"""Megatron's data-parallel wrapper, for weights that are used outside their modules."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from torch import Tensor


class DataParallel(DistributedDataParallel):
    """With `overlap`, gradients are summed during the last backward pass, and weights gathered during the next pass."""

    def __init__(self, gpt: Any, overlap: bool) -> None:
        # A single rank has nothing to sum, and gloo would still copy all its gradients.
        has_other_ranks = dist.get_world_size() > 1
        self._overlap = overlap and has_other_ranks
        options = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=True,
            overlap_grad_reduce=self._overlap,
            overlap_param_gather=self._overlap,
        )
        super().__init__(gpt.config, options, gpt)
        gpt.config.no_sync_func = self.no_sync
        gpt.config.finalize_model_grads_func = finalize_model_grads if has_other_ranks else None
        if self._overlap and gpt.post_process:
            # Megatron waits for a weight when its module is called, which the output layer never is.
            wait_for_weights = self._make_forward_pre_hook()
            gpt.decoder.final_layernorm.register_forward_pre_hook(lambda *_: wait_for_weights(gpt.output_layer))

    def gather_weights(self) -> None:
        """Completes the weights after a step's last update, for whatever reads them before the next forward pass."""
        if self._overlap:
            self.start_param_sync(force_sync=True)

    def _make_backward_post_hook(self, weight: Tensor) -> Callable[..., None]:
        """The head and the experts add to `main_grad` themselves. Megatron's hook wants a dummy gradient for that."""
        add_gradient = super()._make_backward_post_hook(weight)

        def hook(*_: Any) -> None:
            if weight.grad is not None:
                add_gradient()
            elif self._overlap:
                self.param_to_bucket_group[weight].register_grad_ready(weight)

        return hook
