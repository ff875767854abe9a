"""One rank's training: the passes and updates of a step. It knows rows and weights, and nothing of ALIVE's roles."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Literal

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from megatron_alive.actor.adapters import Adapters
from megatron_alive.actor.attention.rotary import RotaryEmbedding
from megatron_alive.actor.colocation.offloading import Offloading
from megatron_alive.actor.kernels import Kernels
from megatron_alive.actor.logprobs import Head, Scores
from megatron_alive.actor.messages import RankUpdate, Recomputation, Update
from megatron_alive.actor.microbatch import Microbatch
from megatron_alive.actor.model import build_model
from megatron_alive.actor.optimizer import SLOW, Optimizer
from megatron_alive.actor.packing import Row
from megatron_alive.actor.patches.ddp import DataParallel
from megatron_alive.actor.settings import ActorSettings
from megatron_alive.actor.shards import model_shards
from megatron_alive.actor.torch_layers.fusion import Fused
from megatron_alive.base.plugins import load_plugin
from megatron_alive.models.architecture import Architecture
from megatron_alive.models.tensors import Read
from megatron_alive.objective.samples import Logprobs

# Takes a micro-batch and its scores on the last pipeline stage, and returns its loss.
LossFunction = Callable[[Microbatch, Scores], Tensor]


class Trainer:
    def __init__(
        self, settings: ActorSettings, architecture: Architecture, read: Read, kernels: Kernels, device: torch.device
    ) -> None:
        self.architecture = architecture
        self._settings = settings
        self._objective = objective = settings.objective
        self._device = device
        if objective.loss:  # A node that cannot load it should fail now, and not after a warm-up.
            load_plugin(objective.loss)
        Fused.is_enabled = kernels.compiled
        self.gpt = build_model(settings, architecture, kernels, device)
        self._adapters = Adapters(self.gpt, architecture, settings.lora) if settings.lora else None
        # LoRA's factors are too small to gain from it, and are used before Megatron would wait for them.
        self.model = DataParallel(self.gpt, overlap=settings.overlap_communication and not settings.lora)
        head_group = parallel_state.get_tensor_model_parallel_group()
        self._head = Head(architecture.vocabulary, head_group, settings.float32_head, keeps_logits=False)
        self._rotary = RotaryEmbedding(architecture, device)
        # `shards` are what is served and exported, and `saved_shards` what a checkpoint holds.
        if self._adapters:
            self.shards = model_shards(self.gpt, architecture, self._adapters.merged_values)
            self.saved_shards = self._adapters.start(settings.seed)
        else:
            self.shards = self.saved_shards = model_shards(self.gpt, architecture)
        self.shards.load(read)
        self.optimizer = Optimizer(settings.optimizer, self.model)
        if objective.has_slow_copy:
            self.optimizer.restart_slow_copy()
        # KL needs the starting weights, but no second model. Unless they are frozen, they wait on the host.
        self._starting_weights = self._copy_weights() if objective.has_kl and not self._adapters else []

    def set_recomputation(self, recomputation: Recomputation) -> None:
        """Sets what the backward pass computes again, in place of what `actor.recompute` says."""
        self.gpt.config.recompute_num_layers = recomputation.layers
        self._head = replace(self._head, keeps_logits=not recomputation.logits)

    def step(self, updates: Sequence[Update], learning_rate: float) -> list[RankUpdate]:
        """Makes the updates in turn. All of them compare with the weights before the first."""
        by_update = [[Microbatch(row, self._device) for row in update.rows] for update in updates]
        compared = [batches[: update.compared_rows] for batches, update in zip(by_update, updates, strict=True)]
        if self._objective.has_kl:
            with self._adapters.disabled() if self._adapters else self._using_weights(self._starting_weights):
                self._record_logprobs("reference", list(chain(*compared)), keep_experts=False)
        for batch in chain(*by_update):  # Only now, since the starting weights choose their own experts.
            batch.follows_sampler = True
        # The first update runs at the old weights, so it needs no pass of its own for them.
        self._record_logprobs("old", list(chain(*compared[1:])), keep_experts=bool(self._settings.replay_routing))
        results = [
            self._update(batches, update, learning_rate) for batches, update in zip(by_update, updates, strict=True)
        ]
        self.model.gather_weights()
        if self._objective.has_slow_copy:
            self.optimizer.move_slow_copy(self._objective.slow_rate)
        return results

    def rehearse(self, update: Update) -> None:
        """Runs an update's passes, so that their memory can be measured. It changes no weight, nor the optimizer."""
        self._compute_gradients([Microbatch(row, self._device) for row in update.rows], update)
        self.model.gather_weights()

    def largest_weight(self) -> float:
        """Returns the largest size of any of this rank's weights, which is NaN if one is."""
        ends = [end.float() for parameter in self.gpt.parameters() for end in parameter.detach().aminmax()]
        return float(torch.stack(ends).abs().max())

    def slow_logprobs(self, rows: Sequence[Row]) -> list[Logprobs]:
        """Returns each row's log-probabilities under the slow copy. Only the last pipeline stage has any."""
        batches = [Microbatch(row, self._device) for row in rows]
        with self._using_slow_copy():
            self._record_logprobs("reference", batches, keep_experts=False)
        return [batch.reference.cpu().numpy() for batch in batches if batch.reference is not None]

    def _update(self, batches: list[Microbatch], update: Update, learning_rate: float) -> RankUpdate:
        self._compute_gradients(batches, update)
        grad_norm = self.optimizer.step(learning_rate)
        sums: Counter[str] = Counter()
        if parallel_state.get_tensor_model_parallel_rank() == 0:
            for batch in batches:
                sums.update(batch.sums())
        return RankUpdate(grad_norm, sums, self._expert_load(batches))

    def _compute_gradients(self, batches: list[Microbatch], update: Update) -> None:
        def loss(batch: Microbatch, scores: Scores) -> Tensor:
            return batch.loss(scores, self._objective, update.importance_weights)

        # Megatron multiplies a row's load-balancing loss by its length; this makes it a mean over the update's tokens.
        self.gpt.config.moe_grad_scale_func = lambda: torch.full((1,), 1 / update.tokens, device=self._device)
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        self.run_rows(batches, loss, forward_only=False)

    def _record_logprobs(
        self, attribute: Literal["old", "reference"], batches: list[Microbatch], keep_experts: bool
    ) -> None:
        """Runs a forward pass, and stores each micro-batch's log-probabilities as that attribute of it.

        With `keep_experts`, later passes send each token to the experts that it went to in this one.
        """

        def record(batch: Microbatch, scores: Scores) -> Tensor:
            setattr(batch, attribute, scores.logprobs)
            return scores.logprobs.sum()  # Megatron wants a loss even without a backward pass.

        if batches:
            with torch.no_grad():
                self.run_rows(batches, record, forward_only=True)
        if not keep_experts:
            for batch in batches:
                batch.experts.clear()

    def run_rows(self, batches: list[Microbatch], loss: LossFunction, forward_only: bool) -> None:
        """Runs the micro-batches through Megatron's pipeline schedule."""
        no_tokens = torch.zeros((), dtype=torch.int, device=self._device)  # see `calculate_per_token_loss`

        def on_last_stage(batch: Microbatch, scores: Scores) -> tuple[Tensor, Tensor, dict[str, Any]]:
            return loss(batch, scores), no_tokens, {}

        def forward(remaining: Iterator[Microbatch], model: Any) -> tuple[Scores | Tensor, Callable[[Scores], Any]]:
            batch = next(remaining)
            output = batch.forward(model, self.architecture, self._rotary, self._settings.temperature, self._head)
            return output, partial(on_last_stage, batch)

        forward_backward = get_forward_backward_func()
        forward_backward(
            forward_step_func=forward,
            data_iterator=iter(batches),
            model=[self.model],
            num_microbatches=len(batches),
            seq_length=self._settings.row_tokens,  # unused: the stages tell each other every row's length
            micro_batch_size=1,
            forward_only=forward_only,
        )

    def _expert_load(self, batches: list[Microbatch]) -> dict[int, list[int]]:
        """Returns, for each of this rank's layers, how many of its tokens each expert got. Forgets the routing."""
        load = {}
        for layer in batches[0].experts:
            chosen = torch.cat([batch.experts[layer] for batch in batches]).flatten().int()
            load[layer] = chosen.bincount(minlength=self.architecture.experts)
        for batch in batches:
            batch.experts.clear()
        return {layer: counts.tolist() for layer, counts in load.items()}

    def _copy_weights(self) -> list[Tensor]:
        return [parameter.detach().to("cpu", copy=True) for parameter in self.gpt.parameters()]

    @contextmanager
    def _using_weights(self, weights: list[Tensor]) -> Iterator[None]:
        """Swaps these weights into the model, while its own wait on the host."""
        present = self._copy_weights()
        for parameter, other in zip(self.gpt.parameters(), weights, strict=True):
            parameter.detach().copy_(other)
        yield
        for parameter, own in zip(self.gpt.parameters(), present, strict=True):
            parameter.detach().copy_(own)

    @contextmanager
    def _using_slow_copy(self) -> Iterator[None]:
        """Each rank puts its shard of the slow copy in place of its shard of the weights, and all gather those."""
        states = self.optimizer.state
        shards = [parameter.detach().view(-1)[state.start : state.end] for parameter, state in states.items()]
        present = [shard.to("cpu", copy=True) for shard in shards]

        def use(values: list[Tensor]) -> None:
            for shard, own in zip(shards, values, strict=True):
                shard.copy_(own)
            self.model.start_param_sync(force_sync=True)

        use([state.tensors[SLOW] for state in states.values()])
        yield
        use(present)

    def offloading(self, on_gpu: bool) -> Offloading:
        """Returns the means to move this rank's state off its GPU. An optimizer on the host has none there."""
        gradients = [buffer.grad_data for buffer in self.model.buffers + self.model.expert_parallel_buffers]
        optimizer = [tensor for state in self.optimizer.state.values() for tensor in state.tensors.values()]
        return Offloading(
            self.gpt.parameters(), gradients, [] if self._settings.optimizer.offload else optimizer, on_gpu
        )

    def allocated_bytes(self) -> dict[str, int]:
        """Returns the bytes of the weights, gradients and optimizer, which `alive plan` predicts."""
        buffers = self.model.buffers + self.model.expert_parallel_buffers
        frozen = sum(parameter.nbytes for parameter in self.gpt.parameters() if not parameter.requires_grad)
        return {
            "weights": frozen + sum(buffer.param_data.nbytes for buffer in buffers),
            "gradients": sum(buffer.grad_data.nbytes for buffer in buffers),
            "optimizer": self.optimizer.allocated_bytes(),
        }
