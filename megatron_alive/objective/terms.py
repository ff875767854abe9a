"""The terms of the loss (Eq. 13 and 14). This table is all that the rest of the package knows of them."""

from dataclasses import dataclass
from enum import Enum, auto

from megatron_alive.config.schema import ObjectiveConfig, Term


class Kind(Enum):
    """What a term's samples hold, and so which loss they get."""

    POLICY = auto()  # an advantage, for the policy gradient
    OFF_POLICY = auto()  # the same, for a response that was sampled after another prompt than it is trained on
    LIKELIHOOD = auto()  # only a response to imitate
    HINTED = auto()  # a second prompt, after which a slow copy of the weights scores the response, as in SDPO


KINDS: dict[Term, Kind] = {
    "constructor": Kind.POLICY,
    "solver": Kind.POLICY,
    "fcp": Kind.LIKELIHOOD,
    "distill": Kind.LIKELIHOOD,
    "sft": Kind.LIKELIHOOD,
    "sdpo": Kind.HINTED,
    "retry": Kind.OFF_POLICY,
    "reviewer": Kind.POLICY,
}
POLICY_TERMS = tuple(name for name, kind in KINDS.items() if kind in (Kind.POLICY, Kind.OFF_POLICY))


@dataclass(frozen=True)
class LossTerm:
    """A term, with what a run's settings say of it."""

    name: Term
    coefficient: float = 1.0
    kl: float = 0.0  # the coefficient of its KL penalty to the starting weights
    entropy_bonus: float = 0.0
    averages_tokens: bool = False  # or else sequences

    @property
    def kind(self) -> Kind:
        return KINDS[self.name]

    @property
    def is_tempered(self) -> bool:
        """Tells whether its loss is of the tempered distribution that samples, and so compares with old weights."""
        return self.kind is not Kind.LIKELIHOOD


def loss_terms(objective: ObjectiveConfig) -> dict[Term, LossTerm]:
    """Returns every term. Recorded samples may be of terms that `objective.terms` does not name."""
    coefficients = {
        "fcp": objective.fcp_weight,
        "distill": objective.distill_weight,
        "retry": objective.retry_weight,
        "reviewer": objective.reviewer_weight,
    }
    kl = {"constructor": objective.constructor_kl, "solver": objective.solver_kl}
    terms = {}
    for name, kind in KINDS.items():
        # A likelihood of the policy's own outputs that is divided by each one's length rewards short outputs.
        averages_tokens = kind is Kind.LIKELIHOOD if objective.averaging == "auto" else objective.averaging == "token"
        entropy_bonus = objective.entropy_bonus if kind is Kind.POLICY else 0.0
        terms[name] = LossTerm(name, coefficients.get(name, 1.0), kl.get(name, 0.0), entropy_bonus, averages_tokens)
    return terms
