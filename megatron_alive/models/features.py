"""The ways in which a model's layers may differ from Llama's. Each default is Llama's own."""

from dataclasses import dataclass
from typing import Literal

# transformers gives the norms of latent attention's narrow vectors this, whatever `rms_norm_eps` says.
LATENT_NORM_EPSILON = 1e-6


@dataclass(frozen=True)
class SigmoidRouter:
    """Scores experts by a sigmoid, chooses by that score plus a fixed bias, and renormalises the chosen scores."""

    scale: float  # multiplies the renormalised scores
    groups: int  # The experts are in so many groups,
    chosen_groups: int  # and a token's experts come from so many of them.


@dataclass(frozen=True)
class LatentAttention:
    """Projects to narrow vectors first, and from those to the heads. One rotated part serves all heads' keys."""

    query_rank: int | None  # None if queries are projected directly
    key_value_rank: int
    plain_size: int  # the dimensions of a head's query and key that are not rotated
    rotary_size: int  # those that are, which follow them
    value_size: int


@dataclass(frozen=True)
class Features:
    # Attention:
    qk_norm: Literal["each_head", "all_heads"] | None = None  # what the RMSNorm of queries and keys spans
    qkv_bias: bool = False
    rotary_share: float = 1  # of a head's dimensions, from its first on
    attention_scale: float | None = None  # multiplies the scores; None is 1 / sqrt(head size)
    latent: LatentAttention | None = None
    # In an MoE:
    sigmoid_router: SigmoidRouter | None = None
    shared_size: int = 0  # the width of an expert that every token uses
    shared_is_gated: bool = False  # a sigmoid of the token scales that expert's output
    dense_layers: int = 0  # so many first layers have a dense MLP,
    dense_size: int = 0  # of this width
    # Constant factors:
    embedding_scale: float = 1
    residual_scale: float = 1  # of what attention and the MLP add
    logits_divisor: float = 1
