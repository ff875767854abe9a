"""The parts that we put into Megatron's transformer layer: attention over rows, a norm, and the choice of experts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor, nn

from megatron_alive.actor.attention import Tree, tree_attention
from megatron_alive.actor.rotary import rotate


@dataclass(kw_only=True)
class RowContext(PackedSeqParams):
    """What the layers need of a row. Megatron hands this argument to each of them, also when it recomputes one."""

    tree: Tree
    cos: Tensor
    sin: Tensor
    experts: dict[int, Tensor] = field(default_factory=dict)  # by layer: those that each token was sent to


class TreeAttention(nn.Module):
    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: RowContext, **__: Any
    ) -> Tensor:
        row = packed_seq_params
        query, key = (rotate(heads.squeeze(1), row.cos, row.sin) for heads in (query, key))
        return tree_attention(query, key, value.squeeze(1), row.tree).reshape(len(query), 1, -1)


class RMSNorm(nn.RMSNorm):
    """Megatron's own wrapper of this norm refuses sequence parallelism, which needs only this mark on the weight."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel


class QueryKeyNorm(RMSNorm):
    """Megatron already sums these gradients over the TP ranks, by their name."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(config, hidden_size, eps)
        vars(self.weight)["sequence_parallel"] = False


class ExpertChoice:
    """Stands where a router keeps its RouterReplay: notes a row's experts, and repeats any that are noted already."""

    def __init__(self, layer: Any) -> None:
        self._layer_number: int = layer.layer_number
        self._noted: dict[int, Tensor] = {}
        layer.mlp.router.router_replay = self
        layer.register_forward_pre_hook(self._enter_row, with_kwargs=True)

    def _enter_row(self, _layer: nn.Module, _arguments: Any, options: dict[str, Any]) -> None:
        self._noted = options["packed_seq_params"].experts

    def get_replay_topk(
        self, scores: Tensor, topk: int, groups: int | None, group_topk: int | None, choose: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        if self._layer_number not in self._noted:
            self._noted[self._layer_number] = choose(scores.detach(), topk, groups, group_topk)[1].to(torch.int16)
        chosen = self._noted[self._layer_number].long()
        return scores.gather(1, chosen), chosen
