"""A run's models, each with its actor and its servers. They are trained and published as one."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from megatron_alive.actor.control.group import RankGroup
from megatron_alive.base.errors import RunError, ServerError, ServersLost
from megatron_alive.base.tasks import in_thread
from megatron_alive.config.variants import Phases
from megatron_alive.driver.actor import Actor
from megatron_alive.driver.inputs import ModelInputs
from megatron_alive.driver.memory import TrainerMemory
from megatron_alive.objective.samples import Metrics, Sample
from megatron_alive.rollout.servers import ServerPool

# How often publishing, a step or an evaluation is tried with restarted servers.
ATTEMPTS = 3
# Of a second model's metrics, these are recorded under its name.
SECOND_MODEL_METRICS = ("grad_norm", "clipped", "logprob_gap", "peak_gb")
# A gap of more nats than this is no rounding error.
LARGEST_ROUNDING_GAP = 0.25


@dataclass(frozen=True)
class Policy:
    inputs: ModelInputs
    actor: Actor | None  # None if the model is frozen
    servers: ServerPool  # empty if the run generates nothing
    memory: TrainerMemory | None = None  # of its actor

    @property
    def name(self) -> str:
        return self.inputs.model.name

    @property
    def ranks(self) -> RankGroup:
        assert self.actor
        return self.actor.ranks

    def versions(self, oldest: int, newest: int) -> dict[str, int]:
        """Returns these steps by the names under which servers know their weights. A frozen model has none."""
        if not self.actor:
            return {}
        return {self.servers.version(step): step for step in range(oldest, newest + 1)}

    def send_weights(self, step: int) -> None:
        """Sends the healthy servers the actor's weights, which follow this step."""
        destination = self.servers.destination()
        if self.actor and destination.urls:
            self.servers.hold()
            with self.servers.roster.pausing():
                failures = self.ranks.publish(destination, self.servers.version(step))
            self.servers.mark_lost(failures)


class Policies:
    """Every process keeps its GPUs. While an `async` method waits for ranks or servers, episodes go on being played."""

    takes_turns = False  # on the same GPUs; see `ColocatedPolicies`

    def __init__(
        self, policies: Sequence[Policy], phases: Phases | None = None, max_logprob_gap: float = math.inf
    ) -> None:
        self.all = policies
        self.main = policies[0]
        self.trained = [policy for policy in policies if policy.actor]
        self.published_step: int | None = None  # the servers have the weights that follow this step; 0 is the start
        self.switch_seconds = 0.0  # spent so far on handing the GPUs over
        # Returns when the servers may be disturbed. Whoever plays steps in the background sets it.
        self.until_played: Callable[[], Awaitable[None]] = partial(asyncio.sleep, 0)
        self._actors = [policy.actor for policy in policies if policy.actor]
        self._phases = phases
        self._max_logprob_gap = max_logprob_gap

    def take_turn(self, policy: Policy) -> Actor:
        """Returns a model's actor, ready to update, load or export. Saving needs no turn."""
        assert policy.actor
        return policy.actor

    def try_to_publish(self, step: int) -> None:
        """Brings the servers up, and opens them to requests with the actors' weights. Those that fail count as lost."""
        for policy in self.all:
            policy.servers.make_ready()
            policy.send_weights(step)
            policy.servers.admit()

    async def publish(self, step: int) -> None:
        """Brings the servers up, and sends them the actors' weights, which follow this step."""
        await self.until_played()
        for _ in range(ATTEMPTS):
            await in_thread(self.try_to_publish, step)
            if not self._first_loss():
                self.published_step = step
                return
        raise ServerError(f"A server did not take the weights in {ATTEMPTS} attempts: {self._first_loss()}")

    async def despite_losses[Result](self, attempt: Callable[[], Awaitable[Result]], when: str) -> Result:
        """Makes the attempt again, on restarted servers, if it loses all of them. Call it only between updates."""
        for _ in range(ATTEMPTS):
            if self._first_loss() and self.published_step is not None:
                await self.publish(self.published_step)
            with suppress(ServersLost):
                return await attempt()
        raise ServerError(f"Every server was lost {ATTEMPTS} times {when}: {self._first_loss()}. See logs/.")

    def check_ranks(self) -> None:
        for policy in self.trained:
            policy.ranks.check()

    @property
    def can_save(self) -> bool:
        """Tells whether every trained model's ranks are well, and hold sound weights of the last step that counts."""
        return all(actor.can_save for actor in self._actors)

    def count_step(self) -> None:
        """Call it when the step that was trained has become the run's last."""
        for actor in self._actors:
            actor.is_ahead = False

    def reason_to_stop(self) -> str | None:
        return next(filter(None, (actor.reason_to_stop() for actor in self._actors)), None)

    async def train(self, samples: Sequence[Sample], step: int, probe: Sample | None = None) -> Metrics:
        """Trains each model on the samples of its own terms. In a second model's turn, the metrics are that one's.

        The `probe` has no loss. It measures the policy's gap if none of the policy's samples can.
        """
        metrics: Metrics = {}
        policy_rests = self._policy_rests(samples, step)
        for policy in self.trained:
            terms = policy.inputs.model.terms
            own_samples = [sample for sample in samples if sample.term in terms]
            if policy is self.main:
                if probe and not any(sample.measures_gap for sample in own_samples):
                    own_samples.append(probe)
                if not policy_rests:
                    metrics |= await in_thread(self._train, policy, own_samples, step)
            elif own_samples or policy_rests:
                own = await in_thread(self._train, policy, own_samples, step)
                if policy_rests:
                    metrics |= own
                metrics |= {key: value for key, value in own.items() if key.partition("/")[2] in terms}
                metrics |= {f"{policy.name}/{key}": own[key] for key in SECOND_MODEL_METRICS}
        self._check_logprob_gap(metrics, step)
        return metrics

    def _policy_rests(self, samples: Sequence[Sample], step: int) -> bool:
        """Tells whether it is a second model's turn. Even without samples, an update would move the policy."""
        terms, phases = self.main.inputs.model.terms, self._phases
        if not (phases and phases.turns) or terms & phases.at(step).terms:
            return False
        return not any(sample.term in terms for sample in samples)  # A replay may have had other turns.

    def _train(self, policy: Policy, samples: Sequence[Sample], step: int) -> Metrics:
        metrics = self.take_turn(policy).train(samples, step)
        if policy.memory:
            policy.memory.after_step()
        return metrics

    def _first_loss(self) -> str | None:
        """Describes one of the lost servers, if there are any."""
        for policy in self.all:
            if policy.servers.has_losses:
                url, reason = policy.servers.first_loss()
                return f"at {url}, {reason}"
        return None

    def _check_logprob_gap(self, metrics: Metrics, step: int) -> None:
        gaps = [value for key, value in metrics.items() if key.endswith("logprob_gap") and value is not None]
        gap = max(gaps, default=0)
        # NaN comes with a skipped update, and those have a limit of their own. Divergence has its own error too.
        if gap <= self._max_logprob_gap or math.isnan(gap) or metrics.get("diverged"):
            return
        if metrics["staleness"]:
            cause = (
                "a step moves the weights too far for samples that lag (lower optimizer.lr or rollout.max_staleness)"
            )
        elif gap > LARGEST_ROUNDING_GAP:
            cause = "the servers have other weights, or serve another model (check rollout.urls and rollout.arguments)"
        else:
            cause = "rounding in bfloat16 or FP8 (raise the bound, and set objective.importance_weights)"
        raise RunError(
            f"Step {step}: vLLM's and Megatron's log-probabilities differ by {gap:.3g} nats a token, past "
            f"rollout.max_logprob_gap ({self._max_logprob_gap:g}). The step was not saved. The likely cause: {cause}."
        )
