"""A model with its actor and its servers."""

from dataclasses import dataclass

from megatron_alive.driver.actor import Actor
from megatron_alive.driver.inputs import ModelInputs
from megatron_alive.driver.memory import TrainerMemory
from megatron_alive.rollout.servers import ServerPool


@dataclass
class Policy:
    inputs: ModelInputs
    actor: Actor | None  # None if the model is frozen
    servers: ServerPool  # empty if the run generates nothing
    memory: TrainerMemory | None = None  # of its actor

    @property
    def name(self) -> str:
        return self.inputs.model.name

    def versions(self, oldest: int, newest: int) -> dict[str, int]:
        """Returns these steps by the names under which servers know their weights. A frozen model has none."""
        if not self.actor:
            return {}
        return {self.servers.version(step): step for step in range(oldest, newest + 1)}

    def try_to_publish(self, step: int) -> None:
        """Brings the servers up, and opens them to requests with the actor's weights. Those that fail count as lost."""
        self.servers.make_ready()
        self.send_weights(step)
        self.servers.admit()

    def send_weights(self, step: int) -> None:
        """Sends the healthy servers the actor's weights, which follow this step."""
        destination = self.servers.destination()
        if self.actor and destination.urls:
            self.servers.hold()
            with self.servers.roster.pausing():
                failures = self.actor.ranks.publish(destination, self.servers.version(step))
            self.servers.mark_lost(failures)

    def put_servers_to_sleep(self) -> None:
        """Nobody would send a frozen model's weights again, so its servers keep them on the host."""
        self.servers.sleep(keep_weights=self.actor is None)
