"""Whose turn it is on GPUs that the trainers and the servers share."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from megatron_alive.actor.control.group import RankGroup
from megatron_alive.base.terminal import warn
from megatron_alive.config.variants import Phases
from megatron_alive.driver.actor import Actor
from megatron_alive.driver.policies import Policies, Policy


class ColocatedPolicies(Policies):
    """The GPUs hold either one trainer's state or the servers' caches. Both sides' weights meet only in between."""

    takes_turns = True

    def __init__(
        self,
        policies: Sequence[Policy],
        server_memory: float,
        phases: Phases | None = None,
        max_logprob_gap: float = math.inf,
    ) -> None:
        super().__init__(policies, phases, max_logprob_gap)
        self._trainers = [actor.ranks for actor in self._actors]
        self._last_trainer: RankGroup | None = None  # the one that had the last turn
        self._servers_share = server_memory * len(policies)
        records = [policy.memory.record for policy in policies if policy.memory]
        self._record = records[0] if len(records) == 1 else None  # of the only trainer
        self._weights_stayed: bool | None = None  # during the servers' turn, if the ranks had the choice

    def take_turn(self, policy: Policy) -> Actor:
        """Hands the GPUs to a model's ranks. The servers then sleep until the next publish."""
        actor = super().take_turn(policy)
        with self._switching():
            self._put_servers_to_sleep()
            for other in self._trainers:
                if other is not actor.ranks:
                    other.offload(keep_weights=False)
            self._last_trainer = actor.ranks
            actor.ranks.reload()
        return actor

    def try_to_publish(self, step: int) -> None:
        self._restart_lost_servers()
        with self._switching():
            if self._last_trainer:  # Its state must leave before another trainer's weights come back.
                self._last_trainer.offload(keep_weights=True)
            for trainer in self._trainers:
                if trainer is not self._last_trainer:
                    trainer.offload(keep_weights=True)
            for policy in self.all:
                policy.servers.wake_weights()
        for policy in self.all:
            policy.send_weights(step)
        with self._switching():
            self._make_room_for_the_caches()
            for policy in self.all:
                policy.servers.wake_cache()
                policy.servers.admit()

    def _make_room_for_the_caches(self) -> None:
        """One trainer's weights stay if they fit beside the servers. Two trainers' always go."""
        if self._record and self._record.weights_may_stay:
            self._weights_stayed = self._trainers[0].make_room(self._servers_share)
        else:
            for trainer in self._trainers:
                trainer.offload(keep_weights=False)

    def _restart_lost_servers(self) -> None:
        """Leaves all servers asleep. vLLM sizes its cache by the memory that is free, so it starts on empty GPUs."""
        for policy in self.all:
            policy.servers.check_health()
        self._put_servers_to_sleep()
        for policy in self.all:
            if policy.servers.has_losses:
                for trainer in self._trainers:
                    trainer.offload(keep_weights=False)
                policy.servers.make_ready()
                put_servers_to_sleep(policy)

    def _put_servers_to_sleep(self) -> None:
        self._learn_from_the_servers_turn()
        for policy in self.all:
            put_servers_to_sleep(policy)

    def _learn_from_the_servers_turn(self) -> None:
        """A server that fails beside the weights, at its wake-up or later, may have lacked their memory."""
        weights_stayed, self._weights_stayed = self._weights_stayed, None
        if weights_stayed is None:
            return
        if not any(policy.servers.has_losses for policy in self.all):
            self._trainers[0].measure_servers()
        elif weights_stayed and self._record:
            warn("A server failed beside the trainer's weights. From now on those wait on the host.")
            self._record.always_offload_weights()

    @contextmanager
    def _switching(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.switch_seconds += time.monotonic() - start


def put_servers_to_sleep(policy: Policy) -> None:
    """Nobody would send a frozen model's weights again, so its servers keep them on the host."""
    policy.servers.sleep(keep_weights=policy.actor is None)
