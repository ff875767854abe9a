"""Rotary embeddings from a row's own positions. Megatron's would silently count along the row instead."""

import math
from typing import Any

import torch
from torch import Tensor


def frequencies(rope: dict[str, Any], head_size: int) -> Tensor:
    plain = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size)
    if rope["rope_type"] == "linear":
        return plain / rope["factor"]
    if rope["rope_type"] == "llama3":
        # Slow frequencies are divided by the factor, fast ones are kept, and those between are blended.
        turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        return (1 - kept) * plain / rope["factor"] + kept * plain
    return plain


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`heads` is [tokens, heads, head size]; the others are [tokens, 1, head size / 2]."""
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
