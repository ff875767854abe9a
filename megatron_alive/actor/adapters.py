"""LoRA. While a layer runs, each adapted weight is replaced by its sum with the adapter's product.

So the layer computes with the very numbers that the servers are sent, and Megatron's and Transformer Engine's modules
need no changes. Only the frozen weights and the factors stay in memory. A weight's gradient exists while its layer's
backward pass runs, and goes on to the factors. That of stacked experts is never formed.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor, nn

from megatron_alive.actor.shards import Shard, Shards, find_shards
from megatron_alive.actor.torch_layers.experts import note_factors
from megatron_alive.base.seeds import derive_seed
from megatron_alive.models.adapters import Lora, adapter_blocks, factors
from megatron_alive.models.architecture import Architecture
from megatron_alive.models.table import Weight
from megatron_alive.models.tensors import join_factors


@dataclass(frozen=True)
class _Adapted:
    """A frozen parameter's shards, in its own order, and the factors of their whole weight or stack."""

    shards: list[Shard]
    pairs: list[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class _Factor:
    """One A or B. For stacked experts it is a stack too, with one of `weights` for each."""

    weights: list[Weight]
    parameter: Tensor
    frozen: Shard

    def shards(self) -> Iterator[Shard]:
        is_copy, is_main_replica = self.frozen.is_copy, self.frozen.is_main_replica
        if not self.frozen.weight.is_expert:
            is_copy = parallel_state.get_tensor_model_parallel_rank() > 0
            is_main_replica = not is_copy and parallel_state.get_data_parallel_rank() == 0
        matrices = self.parameter.detach().view(-1, *self.weights[0].shape)
        for weight, matrix in zip(self.weights, matrices, strict=True):
            yield Shard(weight, (0, 0), matrix, self.parameter, is_copy, is_main_replica)


class Adapters:
    def __init__(self, gpt: Any, architecture: Architecture, lora: Lora) -> None:
        """Freezes the model, and adds the factors to its parameters. It must not be wrapped in DDP yet."""
        self._architecture = architecture
        self._lora = lora
        self._is_enabled = True
        gpt.requires_grad_(False)
        by_parameter: dict[Tensor, list[Shard]] = defaultdict(list)
        for shard in find_shards(gpt, architecture):
            if lora.adapts(shard.weight):
                by_parameter[shard.parameter].append(shard)
        self._factors: list[_Factor] = []
        self._adapted = {parameter: self._adapt(shards) for parameter, shards in by_parameter.items()}
        gpt.adapters = nn.ParameterList(factor.parameter for factor in self._factors)
        for layer in gpt.decoder.layers:
            self._merge_while_running(layer)
        if gpt.pre_process:  # A recomputed layer has a backward pass only if its input wants a gradient.
            gpt.embedding.register_forward_hook(lambda _module, _inputs, output: output.requires_grad_())

    def _adapt(self, shards: list[Shard]) -> _Adapted:
        frozen = shards[0]
        weights = [shard.weight for shard in shards] if frozen.parameter.dim() == 3 else [frozen.weight]
        pairs = []
        for alike in zip(*(factors(self._architecture, weight, self._lora.rank) for weight in weights), strict=True):
            a = self._new_factor([pair.a for pair in alike], frozen)
            b = self._new_factor([pair.b for pair in alike], frozen)
            pairs.append((a, b))
        return _Adapted(shards, pairs)

    def _new_factor(self, weights: list[Weight], frozen: Shard) -> Tensor:
        stack_shape = frozen.parameter.shape[:-2]
        parameter = nn.Parameter(frozen.data.new_empty(*stack_shape, *weights[0].shape))
        if frozen.weight.is_expert:  # These marks tell Megatron which ranks hold the same expert.
            vars(parameter).update(vars(frozen.parameter))
        else:  # Every TP rank holds the whole factor, and this mark has Megatron sum their gradients.
            vars(parameter)["sequence_parallel"] = True
        self._factors.append(_Factor(weights, parameter, frozen))
        return parameter

    def _merge_while_running(self, layer: nn.Module) -> None:
        places = [
            (module._parameters, name, parameter)
            for module in layer.modules()
            for name, parameter in module.named_parameters(recurse=False)
            if parameter in self._adapted
        ]

        def merge(*_: Any) -> None:
            if self._is_enabled:
                for parameters, name, frozen in places:
                    parameters[name] = self._merged(frozen)  # type: ignore[assignment]

        def restore(*_: Any) -> None:
            for parameters, name, frozen in places:
                parameters[name] = frozen

        layer.register_forward_pre_hook(merge)
        layer.register_forward_hook(restore, always_call=True)

    def _merged(self, frozen: Tensor) -> Tensor:
        adapted = self._adapted[frozen]
        a, b = join_factors(adapted.shards[0].weight, adapted.pairs)
        if frozen.dim() == 3:  # Each expert of a stack is whole.
            merged = torch.baddbmm(frozen, b.detach(), a.detach(), alpha=self._lora.scale)
            return note_factors(merged, a, b * self._lora.scale)
        rows, columns = zip(*(shard.region.window for shard in adapted.shards), strict=True)
        return torch.addmm(frozen, torch.cat([b[own] for own in rows]), a[:, columns[0]], alpha=self._lora.scale)

    @torch.no_grad()
    def merged_values(self, parameter: Tensor) -> Tensor:
        """Returns the values with which a parameter of the model takes part in a forward pass."""
        return self._merged(parameter) if parameter in self._adapted else parameter.detach()

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Within it, the model is the one that training started from."""
        self._is_enabled = False
        yield
        self._is_enabled = True

    def start(self, seed: int) -> Shards:
        """Sets the factors as PEFT does, alike in any layout, and returns them. DDP must have moved them by now."""

        def initial(weight: Weight) -> Tensor:
            if weight.key.endswith("lora_B"):
                return torch.zeros(weight.shape)
            generator = torch.Generator().manual_seed(derive_seed(seed, weight.key, weight.index))
            bound = weight.shape[1] ** -0.5
            return torch.empty(weight.shape).uniform_(-bound, bound, generator=generator)

        held = [shard for factor in self._factors for shard in factor.shards()]
        shards = Shards(self._architecture, adapter_blocks(self._architecture, self._lora), held)
        shards.load(initial)
        return shards
