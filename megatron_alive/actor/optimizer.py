"""Megatron's distributed AdamW, with the few things that its own training script would do for it."""

import gc
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from megatron_alive.actor.patches.adam import MOMENTS, clip_in_place, create_state
from megatron_alive.config import schema

SLOW = "slow"


@dataclass(frozen=True)
class ParameterState:
    """What a rank keeps for its range of a flattened parameter."""

    start: int
    end: int
    tensors: dict[str, Tensor]  # the master weights, as `param`, Adam's moments, and any slow copy


class Optimizer:
    def __init__(self, config: schema.OptimizerConfig, model: Any) -> None:
        self._weight_decay = config.weight_decay
        clip_in_place()
        settings = megatron_settings(config, model.config.params_dtype)
        self._megatron = get_megatron_optimizer(settings, [model], use_gloo_process_groups=False)
        if config.offload:  # Megatron makes that optimizer twice, and leaves the first's copies in a reference cycle.
            gc.collect()
        # Megatron chains one optimizer for the dense weights and one for the experts. Each has one Adam.
        self._chained = [chained for chained in self._megatron.chained_optimizers if not chained.is_stub_optimizer]
        self._adams: list[Any] = []
        for chained in self._chained:
            if config.offload:  # A wrapper then keeps the Adam on the host.
                self._adams += chained.optimizer.sub_optimizers
            else:
                self._adams.append(chained.optimizer)
        for adam in self._adams:
            create_state(adam)
        self.state = dict(self._find_state(config.offload))
        self.updates = 0

    def _find_state(self, offload: bool) -> Iterator[tuple[Tensor, ParameterState]]:
        moments = {master: state for adam in self._adams for master, state in adam.state.items()}
        for chained in self._chained:
            for parameter, (group, position) in chained.model_param_group_index_map.items():
                master = chained.optimizer.param_groups[group]["params"][position]
                if offload:
                    master = chained.optimizer.param_to_inner_param[master]
                own = chained._get_model_param_range_map(parameter)["param"]
                tensors = {"param": master.detach()} | {name: moments[master][name] for name in MOMENTS}
                yield parameter, ParameterState(own.start, own.end, tensors)

    @property
    def name(self) -> str:
        return type(self._chained[0].optimizer).__name__

    def zero_grad(self) -> None:
        self._megatron.zero_grad()

    def step(self, learning_rate: float) -> float:
        """Takes a step, and returns the gradient's norm before clipping. If that is not finite, nothing changes."""
        for group in self._megatron.param_groups:
            group["lr"] = learning_rate
            # Megatron's scheduler, which we do not use, is what applies each group's factor: 0 for norms and biases.
            group["weight_decay"] = self._weight_decay * group["wd_mult"]
        self._megatron.prepare_grads()
        norm = float(self._megatron.get_grad_norm())
        if math.isfinite(norm):
            self._megatron.step()
            self.updates += 1
        return norm

    def restart_slow_copy(self) -> None:
        """Starts a moving average of the master weights. It is sharded, saved and offloaded as Adam's moments are."""
        for state in self.state.values():
            if SLOW not in state.tensors:
                state.tensors[SLOW] = torch.empty_like(state.tensors["param"])
            state.tensors[SLOW].copy_(state.tensors["param"])

    def move_slow_copy(self, rate: float) -> None:
        for state in self.state.values():
            state.tensors[SLOW].lerp_(state.tensors["param"], rate)

    def adopt_weights(self) -> None:
        """Copies the model's weights into the master weights. Call it after setting them from outside."""
        self._megatron.reload_model_params()

    def set_updates(self, updates: int) -> None:
        """Sets Adam's step count, on which its bias correction depends. Call it after `state` is loaded."""
        self.updates = updates
        for adam in self._adams:
            if isinstance(adam, torch.optim.AdamW):
                for state in adam.state.values():
                    state["step"].fill_(updates)
            else:  # Transformer Engine's and Apex's count by group.
                for group in adam.param_groups:
                    group["step"] = updates

    def allocated_bytes(self) -> int:
        """Returns the bytes of Adam's moments, and of master weights that are not the model's own."""
        return sum(
            tensor.nbytes
            for parameter, state in self.state.items()
            for tensor in state.tensors.values()
            if tensor.untyped_storage() is not parameter.untyped_storage()
        )


def megatron_settings(config: schema.OptimizerConfig, dtype: torch.dtype) -> OptimizerConfig:
    """Returns our optimizer settings in Megatron's terms."""
    offload = {
        "optimizer_cpu_offload": True,
        "optimizer_offload_fraction": 1.0,
        "use_precision_aware_optimizer": True,
        "store_param_remainders": False,  # or a checkpoint would hold halves of master weights
    }
    return OptimizerConfig(
        optimizer="adam",
        lr=config.lr,
        weight_decay=config.weight_decay,
        adam_beta1=config.beta1,
        adam_beta2=config.beta2,
        adam_eps=config.epsilon,
        clip_grad=config.max_grad_norm,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        use_distributed_optimizer=True,
        **(offload if config.offload else {}),
    )
