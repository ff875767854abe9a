"""Losses of your own: `alive train equations objective.loss=examples/losses.py:sapo`. See docs/guides/extending.md."""

import torch

from megatron_alive import Responses


def sapo(responses: Responses) -> torch.Tensor:
    """SAPO (arXiv 2511.20347) gates the ratio smoothly instead of clipping it, and sooner for a negative advantage."""
    ratios = (responses.logprobs - responses.old_logprobs).exp()
    temperatures = torch.where(responses.advantages > 0, 1.0, 1.05)
    gates = 4 / temperatures * torch.sigmoid(temperatures * (ratios - 1))
    return -gates * responses.advantages


def early_tokens_first(responses: Responses) -> torch.Tensor:
    """REINFORCE, in which a token counts for less the later it comes in its response."""
    by_response = responses.logprobs.split(responses.lengths.tolist())
    discounts = torch.cat([0.999 ** torch.arange(len(own), device=own.device) for own in by_response])
    return -discounts * responses.advantages * responses.logprobs
