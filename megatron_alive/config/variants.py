"""Resolves the settings into what they choose: the constructor, the batches, the models and the phases.

Other packages ask these types, and do not work a choice out from the keys again. Whether the trainer and the
servers take turns depends on the machine too, so `process/` decides that.
"""

from dataclasses import dataclass
from operator import attrgetter
from typing import Literal, get_args

from megatron_alive.config.benchmarks import chosen_benchmarks, custom_settings
from megatron_alive.config.keys import FUNCTIONS
from megatron_alive.config.schema import (
    JUDGE,
    Config,
    EndpointConfig,
    ObjectiveConfig,
    PromptsConfig,
    RolloutConfig,
    SelfPlayConfig,
    TeacherConfig,
    Term,
)

# A model's name is its subfolder in the run's folder and in each checkpoint, and the prefix of its metrics.
POLICY = ""
CONSTRUCTOR = "constructor"


@dataclass(frozen=True)
class ServedModel:
    """The last of the run's models constructs. That is the policy, unless there is a frozen or a decoupled one."""

    author: str  # the value of `selfplay.constructor`


@dataclass(frozen=True)
class ExternalModel:
    endpoint: EndpointConfig


@dataclass(frozen=True)
class RandomSpans:
    words: int


@dataclass(frozen=True)
class FixedQuestions:
    template: str


@dataclass(frozen=True)
class OwnTaskSource:
    function: str


Constructor = ServedModel | ExternalModel | RandomSpans | FixedQuestions | OwnTaskSource


@dataclass(frozen=True)
class Live:
    """Every step plays its own episodes."""


@dataclass(frozen=True)
class Staged:
    """The warm-up's episodes are played, reviewed and trained on by three commands. The later steps are live."""

    stage: Literal["generate", "train"]


@dataclass(frozen=True)
class Replay:
    folder: str  # of the run that recorded the samples


Batches = Live | Staged | Replay


@dataclass(frozen=True)
class RunModel:
    name: str
    path_key: str  # the section of the settings whose `path` names this model
    path: str
    terms: frozenset[str]  # the terms of the loss that may train it; none if it is frozen
    ranks: int
    servers: int  # that the run starts for it
    tensor: int  # the GPUs of each server
    given_urls: tuple[str, ...]  # the servers that are running already

    @property
    def trains(self) -> bool:
        return bool(self.terms)


@dataclass(frozen=True)
class Phase:
    step: int
    reviewer: str
    terms: frozenset[str]


@dataclass(frozen=True)
class Phases:
    """Who reviews at each step, and which loss terms train."""

    warmup_steps: int  # There are none without a teacher, or in a run that has no reviews.
    warmup_terms: frozenset[str]
    reviewer: str  # after the warm-up, as are the next two
    terms: frozenset[str]  # those of `objective.terms`, and `retry`, for which the roles give samples
    turns: tuple[int, int] | None

    def at(self, step: int) -> Phase:
        """Returns the phase of a step, counted from 1."""
        if step <= self.warmup_steps:
            return Phase(step, "teacher", self.warmup_terms)
        if self.turns is None:
            return Phase(step, self.reviewer, self.terms)
        constructor_steps, other_steps = self.turns
        if (step - self.warmup_steps - 1) % (constructor_steps + other_steps) < constructor_steps:
            return Phase(step, self.reviewer, self.terms & {"constructor"})
        return Phase(step, self.reviewer, self.terms - {"constructor"})

    @property
    def has_teacher(self) -> bool:
        return self.warmup_steps > 0 or self.reviewer == "teacher"


@dataclass(frozen=True)
class Resolved:
    """What a run's settings choose."""

    constructor: Constructor
    batches: Batches
    models: tuple[RunModel, ...]  # the policy first
    phases: Phases
    prompts: PromptsConfig  # as the roles are played
    teacher: TeacherConfig
    benchmarks: dict[str, str]  # each with its file or hub dataset, or "" for a built-in one's usual dataset
    functions: tuple[tuple[str, tuple[str, ...]], ...]  # each FILE:FUNCTION that the run calls, with its arguments

    def endpoints(self, after_step: int = 0) -> dict[str, EndpointConfig]:
        """Returns the APIs that the steps after this one will call, by their sections' names."""
        endpoints: dict[str, EndpointConfig] = {}
        if isinstance(self.batches, Replay):
            return endpoints
        warms_up = self.batches == Live() and after_step < self.phases.warmup_steps
        if warms_up or (self.phases.reviewer == "teacher" and self.batches != Staged("generate")):
            endpoints["teacher"] = self.teacher
        if isinstance(self.constructor, ExternalModel):
            endpoints["constructor"] = self.constructor.endpoint
        return endpoints


def resolve(config: Config) -> Resolved:
    selfplay, teacher, replay = config.selfplay, config.teacher, config.run.replay
    phases = _phases(selfplay, config.objective, teacher, config.run.steps)
    # A replay plays and scores nothing, so it calls only the objective's functions.
    called = [key for key in FUNCTIONS if key.startswith("objective.") or not replay]
    named = [(attrgetter(key)(config) or "", FUNCTIONS[key].arguments) for key in called]
    benchmarks = {} if replay else chosen_benchmarks(config.eval)
    named += [(custom_settings(config.eval, name).judge, JUDGE.arguments) for name in benchmarks]
    return Resolved(
        constructor=_constructor(selfplay, config.constructor, config.prompts.question),
        batches=_batches(replay, teacher),
        models=_models(config),
        phases=phases,
        prompts=_played_prompts(config.prompts, phases.has_teacher, selfplay.solver == "given"),
        teacher=teacher,
        benchmarks=benchmarks,
        functions=tuple((name, arguments) for name, arguments in named if ":" in name),
    )


def _constructor(selfplay: SelfPlayConfig, endpoint: EndpointConfig, question: str) -> Constructor:
    name = selfplay.constructor
    if name in ("policy", "frozen", "decoupled"):
        return ServedModel(name)
    if name == "external":
        return ExternalModel(endpoint)
    if name == "random":
        return RandomSpans(selfplay.random_words)
    if name == "questions":
        return FixedQuestions(question)
    return OwnTaskSource(name)


def _batches(replay: str, teacher: TeacherConfig) -> Batches:
    if replay:
        return Replay(replay)
    return Live() if teacher.stage == "live" else Staged(teacher.stage)


def _models(config: Config) -> tuple[RunModel, ...]:
    """This is the only place that decides whether there is a second model."""

    def model(name: str, path: str, terms: frozenset[str], servers: int, urls: tuple[str, ...]) -> RunModel:
        if not config.generates:
            servers, urls = 0, ()
        ranks = config.parallel.processes if terms else 0
        return RunModel(name, name or "model", path, terms, ranks, 0 if urls else servers, config.rollout.tensor, urls)

    constructor, second = config.selfplay.constructor, config.constructor
    second_terms = frozenset({"constructor"} if constructor == "decoupled" else ())
    policy_terms = frozenset(get_args(Term)) - second_terms
    policy = model(POLICY, config.model.path, policy_terms, config.rollout.servers, config.rollout.urls)
    if constructor == "decoupled" or (constructor == "frozen" and not config.run.replay):
        return policy, model(CONSTRUCTOR, second.path or policy.path, second_terms, second.servers, second.urls)
    return (policy,)


def served_model(path: str, rollout: RolloutConfig) -> RunModel:
    """Returns a model that is served but not trained, as by `alive eval`."""
    servers = 0 if rollout.urls else rollout.servers
    return RunModel(POLICY, "model", path, frozenset(), 0, servers, rollout.tensor, rollout.urls)


def _phases(selfplay: SelfPlayConfig, objective: ObjectiveConfig, teacher: TeacherConfig, steps: int) -> Phases:
    wanted = {*objective.terms, "retry"} if "solver" in objective.terms else set(objective.terms)
    terms = frozenset(filter(selfplay.gives_samples_for, wanted))
    warmup_steps = min(teacher.warmup_steps, steps) if teacher.model and selfplay.reviewer != "none" else 0
    warmup_terms = terms | {"distill"} if teacher.warmup_trains == "all" else frozenset({"distill"})
    return Phases(warmup_steps, warmup_terms, selfplay.reviewer, terms, objective.turns)


def _played_prompts(prompts: PromptsConfig, learns_reviews: bool, learns_solutions: bool) -> PromptsConfig:
    """Returns the prompts, without first words for a role that learns another author's replies.

    Those do not begin with the first words, and the policy must be asked later as it was taught.
    """
    taught = [role for role, is_taught in (("reviewer", learns_reviews), ("solver", learns_solutions)) if is_taught]
    return prompts.model_copy(update={r: getattr(prompts, r).model_copy(update={"reply_start": ""}) for r in taught})
