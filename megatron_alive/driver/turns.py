"""Whose turn it is on the GPUs. With `rollout.colocate` it is the servers', or one model's trainer's."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from megatron_alive.actor.group import RankGroup
from megatron_alive.base.terminal import warn
from megatron_alive.driver.policy import Policy


class Turns(Protocol):
    switch_seconds: float  # spent so far on handing the GPUs over

    def give_to_trainer(self, policy: Policy) -> None:
        """Makes sure that this model's ranks can update, load or export. Saving needs no turn."""

    def give_to_servers(self, step: int) -> None:
        """Tries once to have every model's servers ready to generate, with the weights that follow this step."""


class NoTurns:
    """Every process keeps its memory all the time."""

    def __init__(self, policies: Sequence[Policy]) -> None:
        self._policies = policies
        self.switch_seconds = 0.0

    def give_to_trainer(self, policy: Policy) -> None:
        pass

    def give_to_servers(self, step: int) -> None:
        for policy in self._policies:
            policy.try_to_publish(step)


class TakingTurns:
    """The GPUs hold either one trainer's state or the servers' caches. Both sides' weights meet only in between."""

    def __init__(self, policies: Sequence[Policy], server_memory: float) -> None:
        self._policies = policies
        self._trainers = [policy.actor.ranks for policy in policies if policy.actor]
        self._last_trainer: RankGroup | None = None  # the one that had the last turn
        self._servers_share = server_memory * len(policies)
        records = [policy.memory.record for policy in policies if policy.memory]
        self._record = records[0] if len(records) == 1 else None  # of the only trainer
        self._weights_stayed: bool | None = None  # during the servers' turn, if the ranks had the choice
        self.switch_seconds = 0.0

    def give_to_trainer(self, policy: Policy) -> None:
        assert policy.actor
        with self._switching():
            self._put_servers_to_sleep()
            for other in self._trainers:
                if other is not policy.actor.ranks:
                    other.offload(keep_weights=False)
            self._last_trainer = policy.actor.ranks
            policy.actor.ranks.reload()

    def give_to_servers(self, step: int) -> None:
        self._restart_lost_servers()
        with self._switching():
            if self._last_trainer:  # Its state must leave before another trainer's weights come back.
                self._last_trainer.offload(keep_weights=True)
            for trainer in self._trainers:
                if trainer is not self._last_trainer:
                    trainer.offload(keep_weights=True)
            for policy in self._policies:
                policy.servers.wake_weights()
        for policy in self._policies:
            policy.send_weights(step)
        with self._switching():
            self._make_room_for_the_caches()
            for policy in self._policies:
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
        for policy in self._policies:
            policy.servers.check_health()
        self._put_servers_to_sleep()
        for policy in self._policies:
            if policy.servers.has_losses:
                for trainer in self._trainers:
                    trainer.offload(keep_weights=False)
                policy.servers.make_ready()
                policy.put_servers_to_sleep()

    def _put_servers_to_sleep(self) -> None:
        self._learn_from_the_servers_turn()
        for policy in self._policies:
            policy.put_servers_to_sleep()

    def _learn_from_the_servers_turn(self) -> None:
        """A server that fails beside the weights, at its wake-up or later, may have lacked their memory."""
        weights_stayed, self._weights_stayed = self._weights_stayed, None
        if weights_stayed is None:
            return
        if not any(policy.servers.has_losses for policy in self._policies):
            self._trainers[0].measure_servers()
        elif weights_stayed and self._record:
            warn("A server failed beside the trainer's weights. From now on those wait on the host.")
            self._record.always_offload_weights()

    @contextmanager
    def _switching(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.switch_seconds += time.monotonic() - start
