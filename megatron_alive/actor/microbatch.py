"""A row on the device: its forward pass and its loss."""

from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor

from megatron_alive.actor.attention import Tree
from megatron_alive.actor.gathering import select_rows
from megatron_alive.actor.layers import RowContext, SamplerRoutes
from megatron_alive.actor.logprobs import Head, token_logprobs
from megatron_alive.actor.packing import Row
from megatron_alive.actor.rotary import RotaryEmbedding
from megatron_alive.actor.settings import LossSettings
from megatron_alive.actor.transfer import to_device
from megatron_alive.models.architecture import Architecture
from megatron_alive.objective import losses

# Sums over a row's tokens, by name. They stay on the device, since reading one would make the host wait.
Sums = dict[str, Tensor]


class Microbatch:
    """One row, with what the passes of a step have recorded of it."""

    def __init__(self, row: Row, device: torch.device) -> None:
        self.row = row
        self._device = device
        # Filled by passes before the first update, or left empty where those are not needed.
        self.old: Tensor | None = None  # the log-probabilities under the weights before the step
        self.reference: Tensor | None = None  # and under the starting weights
        self.experts: dict[int, Tensor] = {}  # by layer, those that each token was sent to
        self.follows_sampler = False  # in its choice of experts, where the row has the sampler's routes

    def _tensor(self, values: np.ndarray) -> Tensor:
        return to_device(values.astype(np.int64) if values.dtype == np.int32 else values, self._device)

    def _per_token(self, values: np.ndarray) -> Tensor:
        """Repeats each sequence's value for each of its response tokens."""
        return self._tensor(values.repeat(self.row.lengths))

    def _routes(self) -> SamplerRoutes | None:
        """Returns the sampler's routes of the tokens that sequence parallelism gives this rank."""
        routes = self.row.routes
        if not (routes and self.follows_sampler):
            return None
        share = len(self.row.tokens) // parallel_state.get_tensor_model_parallel_world_size()
        first = share * parallel_state.get_tensor_model_parallel_rank()
        own = slice(first, first + share)
        return SamplerRoutes(
            self._tensor(routes.experts[own].astype(np.int16)), self._tensor(routes.is_given[own, None])
        )

    def forward(
        self, model: Any, architecture: Architecture, rotary: RotaryEmbedding, settings: LossSettings, head: Head
    ) -> Tensor:
        """Returns the response tokens' log-probabilities on the last pipeline stage, and hidden states on others."""
        row = self.row
        positions = self._tensor(row.positions)
        rotation = rotary.at(positions, model.config.params_dtype)
        context = RowContext(
            tree=Tree(row.reach, self._device), rotation=rotation, experts=self.experts, sampler_routes=self._routes()
        )

        def read_logprobs(hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, **_: Any) -> Tensor:
            hidden = gather_from_sequence_parallel_region(hidden_states, tensor_parallel_output_grad=True)
            # The policy is the tempered distribution that was sampled; a likelihood term uses the model's own.
            temperatures = np.where(row.has_policy_loss, settings.temperature, 1).astype(np.float32)
            return token_logprobs(
                select_rows(hidden.squeeze(1), self._tensor(row.sources)),
                output_layer.weight if output_weight is None else output_weight,
                self._tensor(row.labels),
                self._per_token(temperatures * architecture.features.logits_divisor),
                head,
            )

        tokens = self._tensor(row.tokens)
        return model(tokens[None], positions[None], None, packed_seq_params=context, output_processor=read_logprobs)

    def loss(self, logprobs: Tensor, settings: LossSettings, importance_weights: bool) -> tuple[Tensor, Sums]:
        """Returns this row's term of the update's loss, and sums for the metrics."""
        row = self.row
        if not len(row.labels):
            return logprobs.sum(), {}
        old = logprobs.detach() if self.old is None else self.old
        is_policy = self._per_token(row.has_policy_loss)
        advantages = self._per_token(row.advantages)
        sampler = self._tensor(row.sampler_logprobs)
        has_sampler = ~sampler.isnan()
        sampler = torch.where(has_sampler, sampler, old)

        # A likelihood term has no ratio. Its log-ratio is left at 0, since an overflow would poison the gradient.
        present = torch.where(is_policy, logprobs, old)
        if settings.algorithm == "gspo":
            ratios = losses.sequence_ratios(present, old, self._tensor(row.lengths))
        else:
            ratios = losses.token_ratios(present, old)
        gain, clipped = losses.surrogate(ratios, advantages, settings.clip_low, settings.clip_high)
        policy_loss = -gain
        slow = None
        if settings.slow_rate is not None:
            slow = self._tensor(row.slow_logprobs)
            is_distilled = ~slow.isnan()
            slow = torch.where(is_distilled, slow, present.detach())
            policy_loss = torch.where(is_distilled, losses.self_distillation(present, old, slow), policy_loss)
        kl = None
        if self.reference is not None:
            kl = losses.kl_estimate(present, torch.where(is_policy, self.reference, old), settings.kl_cap)
            policy_loss = policy_loss + self._per_token(row.kl) * kl
        if importance_weights:
            policy_loss = policy_loss * losses.importance_weights(old, sampler)
        is_masked = None
        if settings.token_band or settings.sequence_band:
            bands = settings.token_band, settings.sequence_band
            is_masked = losses.outside_bands(old, sampler, self._tensor(row.lengths), *bands)
            policy_loss = torch.where(is_masked, 0, policy_loss)
        token_weights = self._per_token(row.loss_weights / row.lengths.astype(np.float32))
        token_losses = token_weights * torch.where(is_policy, policy_loss, losses.likelihood_loss(logprobs))

        names, name_of_sequence = np.unique(row.loss_names, return_inverse=True)
        name_of_token = self._per_token(name_of_sequence)
        sums = {f"loss/{name}": token_losses.detach() * (name_of_token == index) for index, name in enumerate(names)}
        if kl is not None:
            for index in np.unique(name_of_sequence[row.kl > 0]).tolist():
                sums[f"kl/{names[index]}"] = torch.where(name_of_token == index, kl.detach(), 0)
        if slow is not None:
            sums["slow_kl"] = present.detach() - slow
        if is_masked is not None:
            sums["masked"] = is_masked
        sums |= {
            "clipped": clipped,
            "clippable": advantages != 0,
            "gap": (old - sampler).abs(),
            "compared": has_sampler,
        }
        return token_losses.sum(), {name: values.sum(dtype=torch.float32) for name, values in sums.items()}
