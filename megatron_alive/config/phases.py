"""Works out from the settings who reviews at a step, and which loss terms train."""

from dataclasses import dataclass

from megatron_alive.config.schema import Config, PromptsConfig


@dataclass(frozen=True)
class Phase:
    step: int
    reviewer: str
    terms: frozenset[str]


def warmup_steps(config: Config) -> int:
    """Returns the length of the teacher's warm-up. There is none without a teacher, or in a run that has no reviews."""
    if not config.teacher.model or config.selfplay.reviewer == "none":
        return 0
    return min(config.teacher.warmup_steps, config.run.steps)


def played_prompts(config: Config) -> PromptsConfig:
    """Returns the prompts, without first words for a role that learns another author's replies.

    Those do not begin with the first words, and the policy must be asked later as it was taught.
    """
    prompts = config.prompts
    taught = {
        "reviewer": warmup_steps(config) > 0 or config.selfplay.reviewer == "teacher",
        "solver": config.selfplay.solver == "given",
    }
    roles = [role for role, is_taught in taught.items() if is_taught]
    return prompts.model_copy(update={r: getattr(prompts, r).model_copy(update={"reply_start": ""}) for r in roles})


def phase(config: Config, step: int) -> Phase:
    """Returns the reviewer and the loss terms of a step, counted from 1."""
    if step > warmup_steps(config):
        terms = _terms_in_turn(main_terms(config), config.objective.turns, step - warmup_steps(config))
        return Phase(step, config.selfplay.reviewer, terms)
    others = main_terms(config) if config.teacher.warmup_trains == "all" else frozenset()
    return Phase(step, "teacher", others | {"distill"})


def _terms_in_turn(terms: frozenset[str], turns: tuple[int, int] | None, step: int) -> frozenset[str]:
    """Returns those of the terms whose turn it is, so many steps after the warm-up."""
    if turns is None:
        return terms
    constructor_steps, other_steps = turns
    if (step - 1) % (constructor_steps + other_steps) < constructor_steps:
        return terms & {"constructor"}
    return terms - {"constructor"}


def main_terms(config: Config) -> frozenset[str]:
    """Returns the terms that train after the warm-up: those of `objective.terms` for which the roles give samples."""
    selfplay = config.selfplay
    possible = {
        "constructor": selfplay.constructor in ("policy", "decoupled"),
        "solver": selfplay.solver == "policy",
        "fcp": selfplay.reviewer != "none",
        "distill": selfplay.reviewer == "teacher",
        "sft": True,
        "sdpo": selfplay.solver == "policy",
    }
    return frozenset(term for term in config.objective.terms if possible[term])
