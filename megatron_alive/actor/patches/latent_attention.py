"""Megatron's latent attention, adapted to rows."""

from typing import Any

import torch
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch import Tensor, nn

from megatron_alive.actor.attention.module import RowContext
from megatron_alive.actor.torch_layers.norms import RMSNorm
from megatron_alive.models.features import LATENT_NORM_EPSILON

# Checkpoints name the two norms as Transformer Engine's fused layers would.
NORM_KEYS = {
    "self_attention.q_layernorm.": "self_attention.linear_q_up_proj.layer_norm_",
    "self_attention.kv_layernorm.": "self_attention.linear_kv_up_proj.layer_norm_",
}


class RowLatentAttention(MLASelfAttention):
    def __init__(self, config: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(config, *arguments, **options)
        # Megatron would rotate by the place in the row. With angles of 0 it only sorts the interleaved pairs into two
        # halves, which is how `TreeAttention` then rotates them.
        self.rotary_pos_emb.inv_freq.zero_()
        # Transformer Engine's layers keep these whole on each TP rank. torch's split them, and then lose the other
        # ranks' terms of the rotated key's gradient.
        self.linear_kv_down_proj = _WholeLinear(config, config.kv_lora_rank + config.qk_pos_emb_head_dim)
        if config.q_lora_rank:
            self.linear_q_down_proj = _WholeLinear(config, config.q_lora_rank)

    def _resolve_qk_norm_config(self, submodules: Any) -> dict[str, Any]:
        """Megatron would give a query that has no latent a norm too."""
        linear = submodules.linear_q_proj
        projections = dict.fromkeys(("linear_q_proj", "linear_q_up_proj", "linear_kv_up_proj"), linear)
        return projections | dict.fromkeys(("q_layernorm", "kv_layernorm"), _latent_norm)

    def forward(self, hidden_states: Tensor, *_: Any, packed_seq_params: RowContext, **__: Any) -> tuple[Tensor, Any]:
        """Megatron's own needs Transformer Engine, and would take the row for sequences that lie end to end."""
        query, key, value, *_latents = self.get_query_key_value_tensors(hidden_states)
        return self.linear_proj(self.core_attention(query, key, value, packed_seq_params=packed_seq_params))


def _latent_norm(config: Any, hidden_size: int, **_: Any) -> RMSNorm:
    return RMSNorm(config, hidden_size, LATENT_NORM_EPSILON)


class _WholeLinear(nn.Module):
    """A projection of the hidden state that every TP rank applies to its own tokens."""

    def __init__(self, config: Any, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width, config.hidden_size, dtype=config.params_dtype))
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, None]:
        return nn.functional.linear(hidden_states, self.weight), None
