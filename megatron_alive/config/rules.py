"""Checks the rules between settings that need no file to check."""

import os
from collections.abc import Iterator
from operator import attrgetter
from urllib.parse import urlsplit

from megatron_alive.config.benchmarks import benchmark_problems, pattern_problems
from megatron_alive.config.keys import FUNCTIONS
from megatron_alive.config.schema import (
    Config,
    DataConfig,
    EndpointConfig,
    EvalConfig,
    PromptsConfig,
    RoleConfig,
    SelfPlayConfig,
    SourceConfig,
    TeacherConfig,
)
from megatron_alive.config.serving import argument_problems
from megatron_alive.config.variants import Phases, resolve
from megatron_alive.text.templates import COLUMN_FIELD, FIELDS, HINTS, parse, template_problems


def broken_rules(config: Config) -> Iterator[str]:
    """Yields a message for each rule that the settings break. A replay has no rollouts, so few rules apply to it."""
    for key, function in FUNCTIONS.items():
        name = attrgetter(key)(config)
        if name and name not in function.built_in and ":" not in name:
            others = f", or one of: {', '.join(function.built_in)}" if function.built_in else ""
            yield f"{key} is {name!r}, but should be module:function or FILE:FUNCTION{others}."
    if config.run.replay:
        return
    selfplay, phases = config.selfplay, resolve(config).phases
    updates = config.objective.updates_per_step
    yield from _source_rules(config.data, selfplay.cuts_documents)
    yield from _role_rules(selfplay, phases)
    if not phases.terms and phases.warmup_steps < config.run.steps:
        yield f"objective.terms is {list(config.objective.terms)}, but the chosen roles give samples for none of them."
    yield from _problem_rules(selfplay)
    yield from _endpoint_rules("teacher", config.teacher)
    yield from _endpoint_rules("constructor", config.constructor)
    yield from _teacher_rules(config.teacher, phases.warmup_steps, config.run.branch_from)
    if selfplay.documents_per_step % updates:
        yield (
            f"objective.updates_per_step is {updates}, which does not divide selfplay.documents_per_step "
            f"({selfplay.documents_per_step}): updates take equal shares of the documents."
        )
    if not selfplay.mask.strip():
        yield "selfplay.mask is only white space, so the solver could not see it."
    if not all(map(is_server_address, config.rollout.urls + config.constructor.urls)):
        yield "rollout.urls must be addresses like http://host:port, without a password or query: the key is ALIVE_KEY."
    yield from argument_problems(config.rollout)
    yield from prompt_problems(config.prompts, selfplay.task)
    yield from _eval_rules(config.eval)
    if config.run.tokens and (config.optimizer.schedule != "constant" or selfplay.solver == "given"):
        yield "run.tokens needs a run that generates, at a constant rate: a schedule has to know the last step."


def _eval_rules(settings: EvalConfig) -> Iterator[str]:
    yield from benchmark_problems(settings)
    if settings.every and not settings.is_wanted and "heldout_documents" not in settings.model_fields_set:
        yield "eval.every is set, but there is nothing to score. Set eval.heldout_documents or eval.benchmarks."
    if settings.self_correction and settings.feedback:
        yield "eval.self_correction and eval.feedback would each give an answer a critique. Keep one of them."
    samples = [settings.samples, *(custom.samples for custom in settings.custom.values())]
    if settings.temperature == 0 and any(own and own > 1 for own in samples):
        yield "eval.samples is above 1, but at eval.temperature=0 they would all be the same."


def _source_rules(data: DataConfig, cuts_documents: bool) -> Iterator[str]:
    if data.sources and (data.path or data.preset):
        yield "data.sources is set, and so is data.path or data.preset. Keep one; `data.path=` clears a recipe's."
    if not data.sources:
        yield from _reading_rules("data", data, cuts_documents)
    for number, source in enumerate(data.sources):
        key = f"data.sources[{number}]"
        if not (source.path or source.preset):
            yield f"{key} has neither a path nor a preset."
        yield from _reading_rules(key, source, cuts_documents)


def _reading_rules(key: str, source: SourceConfig, cuts_documents: bool) -> Iterator[str]:
    """Checks the settings that say how one source is read. `key` is its name in the messages."""
    if source.column and (source.template or source.preset or source.question or source.solution or source.answer):
        yield f"{key}.column takes one column, so it goes with no template, preset, question, solution or answer."
    if source.template and not (cuts_documents or source.question):
        yield f"{key}.template makes documents, but this run takes fixed questions. Shape those in {key}.question."
    if source.template and not any(name for _escaped, name in COLUMN_FIELD.findall(source.template)):
        yield f"{key}.template names no {{column}}."
    try:
        b"a".decode(source.encoding or "utf-8", "ignore")
    except LookupError:
        yield f"{key}.encoding is {source.encoding!r}, which Python does not know. Try cp1252."


def _role_rules(selfplay: SelfPlayConfig, phases: Phases) -> Iterator[str]:
    terms = phases.terms
    # Each group size, and the terms that can learn nothing when it is 1.
    group_sizes = {"tasks_per_document": {"constructor"}, "solutions_per_task": {"constructor", "solver"}}
    for key, affected_terms in group_sizes.items():
        if getattr(selfplay, key) == 1 and terms & affected_terms:
            yield f"selfplay.{key} is 1, but an advantage compares the members of a group. Use at least 2."
    if selfplay.solver == "given" and (selfplay.constructor, selfplay.reviewer) != ("questions", "none"):
        yield "selfplay.solver is given, which needs selfplay.constructor=questions and selfplay.reviewer=none."
    if selfplay.constructor == "decoupled" and "constructor" not in terms:
        yield "selfplay.constructor is decoupled, but objective.terms would never train it. Use frozen."
    if selfplay.shuffle_reviews and "reviewer" in terms:
        yield "selfplay.shuffle_reviews would give the reviewer term the verdicts on other solutions. Keep one of them."
    if phases.turns and not ("constructor" in terms and len(terms) > 1):
        yield "objective.turns is set, but the run does not train both the constructor term and another."


def _problem_rules(selfplay: SelfPlayConfig) -> Iterator[str]:
    if selfplay.task == "problem" and selfplay.constructor not in ("policy", "frozen", "decoupled"):
        yield "selfplay.task is problem, which needs selfplay.constructor to be policy, frozen or decoupled."
    lowest, highest = selfplay.agreement
    if not any(lowest <= votes / selfplay.votes <= highest for votes in range(1, min(selfplay.votes, 10**4) + 1)):
        yield f"selfplay.agreement is [{lowest}, {highest}], but no number of the {selfplay.votes} votes is within it."


def _endpoint_rules(name: str, endpoint: EndpointConfig) -> Iterator[str]:
    if endpoint.url and not is_server_address(endpoint.url):
        yield f"{name}.url must be like https://host/v1, without a password or query: see {name}.key_variable."
    if endpoint.url and not endpoint.model:
        yield f"{name}.url is set, but {name}.model is not."


def _teacher_rules(teacher: TeacherConfig, warmup_steps: int, branch_from: str) -> Iterator[str]:
    if teacher.template:
        yield from template_problems("teacher.template", teacher.template, *FIELDS["reviewer"])
    if teacher.stage != "live" and not warmup_steps:
        yield "A staged warm-up needs teacher.model, teacher.warmup_steps above 0, and a run that has reviews."
    if teacher.stage == "generate" and branch_from:
        yield "A staged warm-up plays the starting weights, so it does not go with run.branch_from."
    if teacher.stage != "live" and teacher.warmup_trains == "all":
        yield "teacher.warmup_trains is all, but a staged warm-up has only the starting weights' solutions."


def endpoint_problems(endpoints: dict[str, EndpointConfig]) -> Iterator[str]:
    """Checks the APIs that a run will call. `alive plan` can do without them, so these rules stand apart."""
    reasons = {"teacher": "The teacher reviews in this run", "constructor": "selfplay.constructor is external"}
    for name, endpoint in endpoints.items():
        if not endpoint.url:
            yield f"{reasons[name]}, so it needs {name}.url and {name}.model."
        yield from key_problems(endpoint)


def key_problems(endpoint: EndpointConfig) -> Iterator[str]:
    """Yields a message if the endpoint's key could not be sent."""
    key = os.environ.get(endpoint.key_source, "").strip()
    if endpoint.url and not (key.isascii() and key.isprintable()):
        yield f"The key in {endpoint.key_source} has characters that no key has, such as curly quotes."


def prompt_problems(prompts: PromptsConfig, task: str) -> Iterator[str]:
    """Yields what is wrong with the fields of each template, and with the patterns that read the outputs."""
    yield from template_problems("prompts.plain_format", prompts.plain_format, required=("prompt",), optional=())
    yield from template_problems("prompts.question", prompts.question, required=("question",), optional=("mask",))
    yield from template_problems(
        "prompts.given_solution", prompts.given_solution, required=(), optional=("solution", "answer")
    )
    yield from template_problems("prompts.fcp.prefix", prompts.fcp.prefix, required=("critique",), optional=())
    for hint, fields in HINTS.items():
        yield from template_problems(f"prompts.{hint}", getattr(prompts, hint), *fields)
    yield from template_problems("prompts.self_review", prompts.self_review, ("question", "solution"), optional=())
    yield from pattern_problems("prompts.citation", prompts.citation)
    for name, (required, optional) in FIELDS.items():
        role = getattr(prompts, name)
        if name == "constructor" and task == "problem":
            if any(piece.field for piece in parse(role.template)):
                yield "prompts.constructor.template has a field, but with selfplay.task=problem there is no document."
            required, optional = (), required
        yield from template_problems(f"prompts.{name}.template", role.template, required, optional)
        if isinstance(role, RoleConfig):
            yield from pattern_problems(f"prompts.{name}.pattern", role.pattern)
            yield from _example_problems(name, role)


def _example_problems(name: str, role: RoleConfig) -> Iterator[str]:
    used = sorted({piece.field for piece in parse(role.template) if piece.field})
    for number, example in enumerate(role.examples):
        key = f"prompts.{name}.examples[{number}]"
        if missing := [field for field in used if field not in example.fields]:
            yield f"{key}.fields lacks {', '.join(missing)}, which prompts.{name}.template uses."
        if not example.reply.lstrip().startswith(role.reply_start.lstrip()):
            yield f"{key}.reply should begin with prompts.{name}.reply_start, which is {role.reply_start!r}."


def is_server_address(url: str) -> bool:
    """Returns whether this is an HTTP(S) address with no password or query, either of which could hold a secret."""
    try:
        parts = urlsplit(url)
        has_host = bool(parts.hostname) and parts.port != 0  # A port that is no number raises.
        return parts.scheme in ("http", "https") and has_host and not ("@" in url or parts.query)
    except ValueError:
        return False
