"""What the settings come to at a step: who reviews, and which terms train."""

from dataclasses import dataclass

from megatron_alive.config.schema import Config


@dataclass(frozen=True)
class Phase:
    step: int
    reviewer: str
    terms: frozenset[str]


def warmup_steps(config: Config) -> int:
    """There is no warm-up without a teacher, or in a run that has no reviews."""
    wanted = config.teacher.model and config.selfplay.reviewer != "none"
    return min(config.teacher.warmup_steps, config.run.steps) if wanted else 0


def phase(config: Config, step: int) -> Phase:
    if step > warmup_steps(config):
        return Phase(step, config.selfplay.reviewer, main_terms(config))
    others = main_terms(config) if config.teacher.warmup_trains == "all" else frozenset()
    return Phase(step, "teacher", others | {"distill"})


def main_terms(config: Config) -> frozenset[str]:
    """Those of `objective.terms` for which the chosen parts give samples."""
    selfplay = config.selfplay
    possible = {
        "constructor": selfplay.constructor in ("policy", "decoupled"),
        "solver": selfplay.solver == "policy",
        "fcp": selfplay.reviewer != "none",
        "distill": selfplay.reviewer == "teacher",
        "sft": True,
    }
    return frozenset(term for term in config.objective.terms if possible[term])
