"""Knows which settings have no effect on a run, given its other settings, and why."""

from collections.abc import Collection, Iterable, Iterator
from fnmatch import filter as matching
from typing import Any, get_args

from megatron_alive.base.terminal import warn
from megatron_alive.config.benchmarks import HELD_OUT, samples_for
from megatron_alive.config.keys import DEFAULTS, SETTINGS, stated_values
from megatron_alive.config.schema import (
    ActorConfig,
    Config,
    EndpointConfig,
    EvalConfig,
    ObjectiveConfig,
    PromptsConfig,
    SelfPlayConfig,
    SourceConfig,
    Term,
)
from megatron_alive.config.serving import speculation
from megatron_alive.config.variants import ExternalModel, Phases, Replay, Resolved, ServedModel, resolve

# Why some settings have no effect, and which.
Cause = tuple[str, list[str]]


def unused_lines(causes: Iterable[Cause], given: dict[str, Any]) -> Iterator[str]:
    """Yields a line for each cause that leaves some of the given values without effect.

    A value that is the default, or that turns something off, asks for nothing.
    """
    asked = {key for key, value in given.items() if value and value != DEFAULTS[key]}
    for reason, keys in causes:
        if unused := [key for key in keys if key in asked]:
            yield _line(unused, reason)
            asked -= set(unused)


def warn_of_unused_by_all(configs: Collection[Config], keys: Iterable[str]) -> None:
    """Warns of those of a sweep's settings that have no effect on any of its runs."""
    idle = set(keys)
    for config in configs:
        idle &= {key for _, unused in unused_settings(config) for key in unused}
    lines: list[str] = []
    for config in configs if idle else []:
        given = {key: value for key, value in stated_values(config).items() if key in idle}
        lines += unused_lines(unused_settings(config), given)
    for line in dict.fromkeys(lines):
        warn(line)


def warn_of_router_settings(actor: ActorConfig, objective: ObjectiveConfig) -> None:
    """Warns of the settings that a dense model has no use for. Only its config.json tells that it is one."""
    values = {
        "actor.freeze_router": actor.freeze_router,
        "actor.replay_routing": actor.replay_routing,
        "objective.load_balancing": objective.load_balancing,
    }
    if unused := [key for key, value in values.items() if value]:
        warn(_line(unused, "the model is dense"))


def _line(keys: list[str], reason: str) -> str:
    named = "A part of objective.terms" if keys == ["objective.terms"] else ", ".join(keys)
    return f"{named} {'has' if len(keys) == 1 else 'have'} no effect, since {reason}."


def _keys(*patterns: str) -> list[str]:
    return [key for pattern in patterns for key in matching(SETTINGS, pattern)]


def unused_settings(config: Config) -> Iterator[Cause]:
    """Yields each cause with the settings that it leaves unused, whether or not they are set. The broadest is first."""
    resolved, selfplay, actor = resolve(config), config.selfplay, config.actor
    reading = [f"data.{name}" for name in SourceConfig.model_fields]
    phases = resolved.phases
    trained = phases.terms | phases.warmup_terms if phases.warmup_steps else phases.terms
    if isinstance(resolved.batches, Replay):
        trained = frozenset(get_args(Term))
        played = _keys("data.*", "selfplay.*", "prompts.*", "eval.*", "teacher.*", "rollout.*")
        for_training = ("selfplay.constructor", "selfplay.temperature", "rollout.quantization")
        yield "a replay plays and scores nothing", [key for key in played if key not in for_training]
        if not config.objective.has_slow_copy:
            yield "a replay trains every term that was recorded", ["objective.terms"]
    if not config.reads_corpus:
        yield "the run reads no corpus", [*reading, "data.sources", "data.cache", "eval.heldout_documents"]
    if config.data.sources:
        yield "each of data.sources has its own", reading
    if not config.generates:
        unused = _keys("rollout.*")
        if config.run.replay:  # It weighs the samples as the run did that recorded them.
            unused.remove("rollout.quantization")
        yield "the run generates nothing", unused
    if not any(model.servers for model in resolved.models):
        started = ["rollout.python", "rollout.memory_share", "rollout.cpu_cache_gb", "rollout.arguments"]
        yield "the run starts no server", [*started, "rollout.expert_parallel", "rollout.speculative_tokens"]
    if not speculation(config.rollout):
        yield "rollout.speculative_tokens is 0", ["plan.accepted_share"]
    if config.rollout.tensor == 1:
        yield "rollout.tensor is 1", ["rollout.expert_parallel"]
    for section, urls in (("rollout", config.rollout.urls), ("constructor", config.constructor.urls)):
        if urls:
            yield f"{section}.urls names servers that are running", [f"{section}.servers"]
    yield from _of_constructor(selfplay, resolved)
    yield from _of_reviews(phases)
    yield from _of_prompts(config.prompts, selfplay)
    yield from _of_evaluation(config.eval, config.holds_out, list(resolved.benchmarks), config.data.decontaminate)
    yield from _of_objective(config.objective, trained)
    if "fcp" not in phases.terms and not (selfplay.feedback or config.eval.feedback):
        yield "nothing is played or trained under a critique", _keys("prompts.fcp.*")
    if not config.eval.self_correction:
        yield "eval.self_correction is false", ["prompts.self_review"]
        if "retry" not in trained:
            yield "nothing gets a second attempt", ["prompts.retry_hint"]
    if not config.lora.rank:
        yield "lora.rank is 0", ["lora.alpha", "lora.targets"]
    else:
        yield "LoRA's gradients are summed after the backward pass", ["actor.overlap_communication"]
    if config.parallel.expert == 1:
        yield "parallel.expert is 1", ["actor.dispatcher"]
    if actor.replay_routing is True and config.objective.updates_per_step == 1:
        yield "objective.updates_per_step is 1", ["actor.replay_routing"]


def _of_constructor(selfplay: SelfPlayConfig, resolved: Resolved) -> Iterator[Cause]:
    chosen = f"selfplay.constructor is {selfplay.constructor}"
    is_model = isinstance(resolved.constructor, ServedModel | ExternalModel)
    if len(resolved.models) == 1:
        yield chosen, ["constructor.path", "constructor.servers", "constructor.urls"]
    if not isinstance(resolved.constructor, ExternalModel):
        yield chosen, [f"constructor.{name}" for name in EndpointConfig.model_fields]
    if not is_model:
        yield chosen, _keys("prompts.constructor.*")
    if selfplay.cuts_documents:
        yield chosen, ["prompts.question"]
    else:
        yield chosen, ["selfplay.max_occurrences"]
    if selfplay.task == "span":
        yield "selfplay.task is span", ["selfplay.votes", "selfplay.agreement"]
    else:
        yield "selfplay.task is problem", ["selfplay.max_occurrences", "selfplay.random_words"]
    if selfplay.constructor != "random" and not (is_model and selfplay.replace_repeats):
        yield "no task hides a random span", ["selfplay.random_words"]


def _of_reviews(phases: Phases) -> Iterator[Cause]:
    if phases.reviewer == "none":
        reviews = "selfplay.*reviews", "selfplay.score_weight_*", "selfplay.long_target_tokens", "prompts.reviewer.*"
        unused = _keys(*reviews, "teacher.*")
        unused.remove("prompts.reviewer.max_tokens")  # The context must have room for it all the same.
        yield "selfplay.reviewer is none", unused
    if not phases.has_teacher:
        yield "no teacher reviews, which takes teacher.model and a warm-up or selfplay.reviewer", _keys("teacher.*")
    if not phases.warmup_steps:
        yield "the run has no warm-up", ["teacher.warmup_trains"]


def _of_prompts(prompts: PromptsConfig, selfplay: SelfPlayConfig) -> Iterator[Cause]:
    if prompts.style == "chat":
        yield "prompts.style is chat", ["prompts.plain_format", *_keys("prompts.*.stop")]
    if prompts.style == "plain":
        yield "prompts.style is plain", ["prompts.thinking"]
    if prompts.fcp.feedback_first:
        yield "prompts.fcp.feedback_first is true", ["prompts.fcp.template"]
    if selfplay.solver == "policy":
        yield "selfplay.solver is policy", ["prompts.given_solution"]


def _of_evaluation(settings: EvalConfig, holds_out: bool, benchmarks: list[str], keeps_out: bool) -> Iterator[Cause]:
    # The questions of a benchmark that is scored later are read too, to keep them out of training.
    read = []
    if not keeps_out:
        yield "data.decontaminate is false", ["eval.scored_later"]
    elif settings.scored_later:
        read = _keys("eval.scored_later", "eval.data", "eval.custom", "eval.livecodebench.*")
    if not (holds_out or benchmarks):
        idle = [key for key in _keys("eval.*") if key not in read]
        yield "the run scores nothing: see eval.heldout_documents and eval.benchmarks", idle
    if not holds_out:
        yield "no documents are held out", _keys("eval.heldout_share", "eval.mask*")
    if not benchmarks:
        idle = ["eval.data", "eval.custom", "eval.limit", "eval.max_tokens"]
        yield "eval.benchmarks is empty", [key for key in idle if key not in read]
    if settings.masks_by != "random":
        yield "eval.masks_by chooses the spans", ["eval.mask_words"]
    if not any(settings.temperature_for(samples_for(settings, name)) for name in (HELD_OUT, *benchmarks)):
        yield "evaluation is greedy: see eval.temperature", ["eval.top_p"]
    yield "only `alive eval` compares two models", ["eval.base"]


def _of_objective(objective: ObjectiveConfig, trained: frozenset[str]) -> Iterator[Cause]:
    of_term = {
        "constructor": ["objective.constructor_kl", "selfplay.constructor_reward", "selfplay.repeat_penalty"],
        "solver": ["objective.solver_kl", "objective.drop_unsolved", "selfplay.solver_reward"],
        "fcp": ["objective.fcp_weight"],
        "distill": ["objective.distill_weight"],
        "retry": ["objective.retry_weight", "selfplay.second_attempts", "selfplay.retry_control", "prompts.citation"],
        "reviewer": ["objective.reviewer_weight"],
    }
    for term, keys in of_term.items():
        if term not in trained:
            yield f"the {term} term does not train", keys
    if idle := [term for term in objective.terms if term not in trained]:
        yield f"the chosen roles give no samples for {' or '.join(idle)}", ["objective.terms"]
    clips = ["objective.clip_low", "objective.clip_high"]
    if not trained & {"constructor", "solver", "retry", "reviewer"}:
        surrogate = "objective.algorithm", "objective.loss", "objective.entropy_bonus", "objective.*_band"
        yield "no policy term trains", _keys(*surrogate, *clips, "objective.shuffle_advantages")
    if objective.loss:
        yield "objective.loss replaces the surrogate", ["objective.algorithm", *clips]
    if objective.updates_per_step == 1:  # Every algorithm then has the same gradient.
        yield "objective.updates_per_step is 1, and so is every probability ratio", ["objective.algorithm", *clips]
    if not objective.has_kl:
        yield "there is no KL penalty", ["objective.kl_cap"]
    if not objective.has_slow_copy:
        yield "no term has a slow copy", ["objective.slow_rate", "prompts.solution_hint", "prompts.critique_hint"]
    if not objective.filter_groups:
        yield "objective.filter_groups is false", ["objective.max_rounds"]
