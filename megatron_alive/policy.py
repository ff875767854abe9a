"""A model with its ranks and servers. A run has one, or two when another model constructs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from megatron_alive.actor.group import ActorGroup, Metrics
from megatron_alive.launch.processes import running
from megatron_alive.launch.site import SECOND, Site
from megatron_alive.objective.samples import Sample
from megatron_alive.preflight import Inputs
from megatron_alive.rollout.servers import Servers


@dataclass
class Policy:
    name: str  # of its subfolder in the run's folder and in each checkpoint; empty for the main one
    inputs: Inputs
    actors: ActorGroup | None  # None if it is frozen
    servers: Servers | None  # None if nothing is sampled
    version: str | None = None

    def publish(self, step: int) -> None:
        """Afterwards its servers are up, at the weights that follow this step."""
        actors = self.actors
        self.version = str(step) if actors else None
        if self.servers:
            self.servers.update(lambda to: actors.call("publish", to, self.version)[0] if actors else {})


@contextmanager
def running_policies(inputs: Inputs, site: Site, run: Path, check: Callable[[], None]) -> Iterator[list[Policy]]:
    with ExitStack() as stack:
        policies = []
        for name, own, place in (("", inputs, site), (SECOND, inputs.second, site.second)):
            if own and place:
                (run / name / "logs").mkdir(parents=True, exist_ok=True)
                started = stack.enter_context(running(own.config, own, place, run / name, check))
                policies.append(Policy(name, own, *started))
                if place.shared_gpus and (servers := policies[-1].servers):
                    servers.update(lambda _: {})  # It must have taken its memory before anything else starts.
        yield policies


def learners(policies: Sequence[Policy]) -> dict[str, tuple[ActorGroup, Path]]:
    """The ranks and starting folder of each one that trains."""
    return {policy.name: (policy.actors, policy.inputs.folder) for policy in policies if policy.actors}


def train_policies(policies: Sequence[Policy], samples: Sequence[Sample], step: int) -> Metrics:
    """A second model that trains takes the constructor's term from the main one."""
    main, *others = (actors for actors, _ in learners(policies).values())
    metrics = main.train([sample for sample in samples if not (others and sample.term == "constructor")], step)
    for second in others:
        if constructions := [sample for sample in samples if sample.term == "constructor"]:
            own = second.train(constructions, step)
            metrics |= {key: own[key] for key in ("loss/constructor", "trained/constructor")}
            metrics |= {f"{SECOND}/{key}": own[key] for key in ("grad_norm", "clipped", "logprob_gap", "peak_gb")}
    return metrics
