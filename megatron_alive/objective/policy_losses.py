"""The policy-gradient losses: GRPO, GSPO, CISPO and a user's own. Each returns one float32 loss for each token."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from megatron_alive.base.errors import UserError
from megatron_alive.base.plugins import load_plugin
from megatron_alive.base.terminal import warn
from megatron_alive.config.schema import ObjectiveConfig


@dataclass(frozen=True)
class Responses:
    """What `objective.loss` is given: some whole responses of one term, end to end, without their prompts."""

    logprobs: Tensor  # of each token, under the present weights; the only one that has a gradient
    old_logprobs: Tensor  # under the weights before the step's first update
    advantages: Tensor  # each response's, repeated for each of its tokens
    lengths: Tensor  # of each response
    term: str  # constructor, solver, retry or reviewer


# It returns each token's loss, and a mask of the tokens that were clipped, if that is known.
PolicyLoss = Callable[[Responses], tuple[Tensor, Tensor | None]]


def choose_policy_loss(objective: ObjectiveConfig) -> PolicyLoss:
    if objective.loss:
        return partial(own_loss, objective.loss)
    low, high = objective.clips
    return partial(ALGORITHMS[objective.algorithm], low=low, high=high)


def token_ratios(logprobs: Tensor, old: Tensor) -> Tensor:
    """Returns GRPO's ratios (Eq. 11), one for each token."""
    return (logprobs - old).exp()


def sequence_ratios(logprobs: Tensor, old: Tensor, lengths: Tensor) -> Tensor:
    """Returns GSPO's ratios (Eq. 11): exp of a sequence's mean log-ratio, repeated for each of its tokens.

    The gradient goes through each token's own log-probability. Averaged over a sequence that is GSPO's gradient, and
    it lets an importance weight scale one token's share.
    """
    # Checking the lengths would make the host wait for the GPU.
    means = torch.segment_reduce((logprobs - old).detach(), "mean", lengths=lengths, unsafe=True)
    return (means.repeat_interleave(lengths, output_size=len(logprobs)) + (logprobs - logprobs.detach())).exp()


def clipped_surrogate(ratios: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Returns the negative of Eq. 6 and 10's clipped objective, and a mask of the tokens whose gradient it stops."""
    clipped = ((advantages > 0) & (ratios > 1 + high)) | ((advantages < 0) & (ratios < 1 - low))
    return -torch.where(clipped, ratios.detach().clamp(1 - low, 1 + high), ratios) * advantages, clipped


def grpo(responses: Responses, low: float, high: float) -> tuple[Tensor, Tensor]:
    ratios = token_ratios(responses.logprobs, responses.old_logprobs)
    return clipped_surrogate(ratios, responses.advantages, low, high)


def gspo(responses: Responses, low: float, high: float) -> tuple[Tensor, Tensor]:
    ratios = sequence_ratios(responses.logprobs, responses.old_logprobs, responses.lengths)
    return clipped_surrogate(ratios, responses.advantages, low, high)


def cispo(responses: Responses, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Clips the ratio as a constant weight, as MiniMax-M1 does, so that a clipped token keeps its gradient."""
    ratios = token_ratios(responses.logprobs.detach(), responses.old_logprobs)
    weights = ratios.clamp(1 - low, 1 + high)
    return -weights * responses.advantages * responses.logprobs, (weights != ratios) & (responses.advantages != 0)


ALGORITHMS = {"grpo": grpo, "gspo": gspo, "cispo": cispo}


def own_loss(name: str, responses: Responses) -> tuple[Tensor, None]:
    """Calls the user's function. A result that would train on something else than was meant is an error."""
    function = load_plugin(name)
    try:
        losses = function(responses)
    except Exception as error:
        _this_call, *frames = traceback.format_tb(error.__traceback__)
        raise UserError(f"objective.loss raised {type(error).__name__}: {error}\n{''.join(frames)}".rstrip()) from None
    shape = list(responses.logprobs.shape)
    if not isinstance(losses, Tensor) or list(losses.shape) != shape:
        found = f"a tensor of shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        raise UserError(
            f"objective.loss returned {found}, but must return each token's loss, in the shape of logprobs, {shape}. "
            "objective.averaging takes the mean."
        )
    if not losses.requires_grad:
        raise UserError("objective.loss returned a tensor without a gradient. It must depend on logprobs.")
    return losses, None


def check_own_loss(name: str) -> None:
    """Tries the user's function on the CPU, so that a mistake in it shows before any GPU is taken."""
    logprobs = torch.tensor([-0.5, -2.0, -1.0, -0.2, -3.0], requires_grad=True)
    old_logprobs = torch.tensor([-0.5, -1.5, -1.1, -0.2, -3.5])
    advantages = torch.tensor([1.0, 1.0, -1.0, -1.0, -1.0])
    together, _ = own_loss(name, Responses(logprobs, old_logprobs, advantages, torch.tensor([2, 3]), "solver"))
    alone, _ = own_loss(name, Responses(logprobs[:2], old_logprobs[:2], advantages[:2], torch.tensor([2]), "solver"))
    if not torch.allclose(together[:2], alone, atol=1e-5):
        warn(
            "objective.loss gives a response other losses alone than beside another. Which responses share a call "
            "depends on the parallel layout and on actor.row_tokens, and so will the gradient."
        )
