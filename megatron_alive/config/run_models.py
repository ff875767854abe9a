"""The models of a run: the policy, and a second model if another one constructs the tasks.

This is the only place that decides whether there is a second one. Everything else goes through the list.
"""

from dataclasses import dataclass
from typing import get_args

from megatron_alive.config.schema import Config, Term

# A model's name is its subfolder in the run's folder and in each checkpoint, and the prefix of its metrics.
POLICY = ""
CONSTRUCTOR = "constructor"


@dataclass(frozen=True)
class RunModel:
    name: str
    path_key: str  # the section of the settings whose `path` names this model
    config: Config  # the run's settings, with this model's own path and servers in the policy's place
    terms: frozenset[str]  # the terms of the loss that train it; none if it is frozen

    @property
    def trains(self) -> bool:
        return bool(self.terms)

    @property
    def ranks(self) -> int:
        return self.config.parallel.processes if self.trains else 0

    @property
    def servers(self) -> int:
        """Returns how many servers the run starts for it. Those at `rollout.urls` are running already."""
        if not self.config.generates or self.config.rollout.urls:
            return 0
        return self.config.rollout.servers

    @property
    def given_urls(self) -> tuple[str, ...]:
        """Returns the servers that are running already, if the run has any use for them."""
        return self.config.rollout.urls if self.config.generates else ()


def run_models(config: Config) -> list[RunModel]:
    """Returns the policy first. The last model is the one that constructs."""
    all_terms = frozenset(get_args(Term))
    if config.selfplay.constructor == "decoupled":
        own_terms = frozenset({"constructor"})
        return [RunModel(POLICY, "model", config, all_terms - own_terms), _constructor(config, own_terms)]
    policy = RunModel(POLICY, "model", config, all_terms)
    if config.selfplay.constructor == "frozen" and not config.run.replay:
        return [policy, _constructor(config, frozenset())]
    return [policy]


def served_model(config: Config) -> RunModel:
    """Returns `model.path` as a model that is served but not trained, as for `alive eval`."""
    return RunModel(POLICY, "model", config, frozenset())


def _constructor(config: Config, terms: frozenset[str]) -> RunModel:
    """Returns the second model, with settings in which it takes the policy's place."""
    own = config.constructor
    config = config.changed("model", path=own.path or config.model.path)
    config = config.changed("rollout", servers=own.servers, urls=own.urls)
    if config.objective.has_slow_copy:  # Only the policy needs one.
        config = config.changed("objective", terms=tuple(term for term in config.objective.terms if term != "sdpo"))
    return RunModel(CONSTRUCTOR, "constructor", config.changed("selfplay", constructor="policy"), terms)
