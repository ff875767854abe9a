"""A row on the device: its forward pass and its loss."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor

from megatron_alive.actor.attention.module import RowContext, SamplerRoutes
from megatron_alive.actor.attention.rotary import RotaryEmbedding
from megatron_alive.actor.attention.tree import Tree
from megatron_alive.actor.logprobs import Head, Scores, select_rows, token_scores
from megatron_alive.actor.packing import Row, RowTerm
from megatron_alive.actor.transfer import to_device
from megatron_alive.config.schema import ObjectiveConfig
from megatron_alive.models.architecture import Architecture
from megatron_alive.objective.losses import TermTokens, term_loss
from megatron_alive.objective.policy_losses import Responses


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
        # What the loss has measured. The sums stay on the device, since reading one would make the host wait.
        self._sums: list[tuple[str, Tensor]] = []

    def _tensor(self, values: np.ndarray) -> Tensor:
        return to_device(values.astype(np.int64) if values.dtype == np.int32 else values, self._device)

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
        self, model: Any, architecture: Architecture, rotary: RotaryEmbedding, temperature: float, head: Head
    ) -> Scores | Tensor:
        """Returns the response tokens' scores on the last pipeline stage, and hidden states on the others."""
        row = self.row
        positions = self._tensor(row.positions)
        rotation = rotary.at(positions, model.config.params_dtype)
        context = RowContext(
            tree=Tree(row.reach, self._device), rotation=rotation, experts=self.experts, sampler_routes=self._routes()
        )

        def read_scores(hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, **_: Any) -> Scores:
            hidden = gather_from_sequence_parallel_region(hidden_states, tensor_parallel_output_grad=True)
            # The policy is the tempered distribution that was sampled; a likelihood term uses the model's own.
            temperatures = np.ones(len(row.labels), np.float32)
            for part in row.terms:
                if part.term.is_tempered:
                    temperatures[part.tokens] = temperature
            return token_scores(
                select_rows(hidden.squeeze(1), self._tensor(row.sources)),
                output_layer.weight if output_weight is None else output_weight,
                self._tensor(row.labels),
                self._tensor(temperatures * architecture.features.logits_divisor),
                head,
                with_entropy=torch.is_grad_enabled() and any(part.term.entropy_bonus for part in row.terms),
            )

        tokens = self._tensor(row.tokens)
        return model(tokens[None], positions[None], None, packed_seq_params=context, output_processor=read_scores)

    def loss(self, scores: Scores, objective: ObjectiveConfig, importance_weights: bool) -> Tensor:
        """Returns this row's share of the update's loss."""
        total = scores.logprobs[:0].sum()  # A row that is only padding needs a backward pass too.
        for part in self.row.terms:
            loss, measures = term_loss(part.term, self._term_tokens(part, scores), objective, importance_weights)
            total = total + loss
            self._sums += [(name, values.detach().sum(dtype=torch.float32)) for name, values in measures.items()]
        return total

    def _term_tokens(self, part: RowTerm, scores: Scores) -> TermTokens:
        logprobs = scores.logprobs[part.tokens]
        # The first update runs at the old weights, and so has no pass of its own for them.
        old = logprobs.detach().clone() if self.old is None else self.old[part.tokens]
        advantages = self._tensor(part.advantages.repeat(part.lengths))
        token_weights = part.loss_weights / part.lengths.astype(np.float32)
        return TermTokens(
            Responses(logprobs, old, advantages, self._tensor(part.lengths), part.term.name),
            weights=self._tensor(token_weights.repeat(part.lengths)),
            sampler_logprobs=None if part.sampler_logprobs is None else self._tensor(part.sampler_logprobs),
            reference_logprobs=None if self.reference is None else self.reference[part.tokens],
            slow_logprobs=None if part.slow_logprobs is None else self._tensor(part.slow_logprobs),
            entropy=None if scores.entropy is None else scores.entropy[part.tokens],
        )

    def sums(self) -> Counter[str]:
        """Returns what the loss has measured, summed over the row's tokens."""
        sums: Counter[str] = Counter()
        for name, total in self._sums:
            sums.update({name: float(total)})
        return sums
