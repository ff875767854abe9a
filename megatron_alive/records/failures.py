"""The known ways for self-play to fail, read off a run's last steps and put in plain words."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import fmean
from typing import Any, Self

from megatron_alive.config.keys import DEFAULTS
from megatron_alive.config.schema import PromptsConfig, SelfPlayConfig
from megatron_alive.objective.terms import KINDS, POLICY_TERMS

WINDOW = 5  # steps
# A warning comes when the mean over the window reaches one of these limits.
DUPLICATE_LIMIT = 0.75  # of the most that there can be, which is all of a document's tasks but one
INVALID_LIMIT = 0.5
LOWEST_UNSOLVED_LIMIT = 0.5  # however large N is
TRIVIAL_LIMIT = 0.9
CLIPPED_LIMIT = 0.8
CUT_OFF_LIMIT = 0.5  # of any one role's outputs
UNREADABLE_LIMIT = 2 / 3
REVEALING_LIMIT = 0.5
WRONG_SCORE_LIMIT = 0.6
UNSOLVED_ADVANTAGE_LIMIT = 0.75
# It also comes when the mean falls below one of these.
MIN_MATCH_CHANCE = 1 / 32  # of one solution, as the fraction of tasks that none of N solved implies it
MIN_USABLE = 0.75  # tasks for each document
MIN_SOLUTION_SHARE = 0.01  # of the solver's max_tokens
MIN_REVIEW_MARGIN = 0.05
MIN_ENTROPY = 0.01
MIN_RATIO_TO_START = 0.25  # of the entropy, or of the solutions' length, to that in the run's first steps
# The trainer computes in float32 at most, so a larger metric means nothing. Sums of such numbers would also overflow.
LARGEST_METRIC = 3.4e38
MOST_NAMED = 3  # of the metrics that are out of range

Lines = Sequence[dict[str, Any]]


@dataclass(frozen=True)
class Sizes:
    """The settings that the limits follow from."""

    tasks: int  # M
    solutions: int  # N
    solver_tokens: int

    @classmethod
    def of(cls, selfplay: SelfPlayConfig, prompts: PromptsConfig) -> Self:
        return cls(selfplay.tasks_per_document, selfplay.solutions_per_task, prompts.solver.max_tokens)

    @classmethod
    def of_saved(cls, settings: dict[str, Any]) -> Self:
        keys = "selfplay.tasks_per_document", "selfplay.solutions_per_task", "prompts.solver.max_tokens"
        return cls(*(settings.get(key, DEFAULTS[key]) for key in keys))


def is_in_range(value: object) -> bool:
    """Tells whether a metric's value is a number that can be averaged and drawn."""
    return isinstance(value, int | float) and abs(value) <= LARGEST_METRIC


def is_out_of_range(value: object) -> bool:
    return isinstance(value, int | float) and not is_in_range(value)


def steps_without_usable_task(metrics: Lines) -> int:
    """Counts such steps back from the last. One that trains on texts, or on second attempts, needs no usable task."""

    def is_wasted(step: dict[str, Any]) -> bool:
        other_terms = set(KINDS).difference(POLICY_TERMS) | {"retry"}
        if step.get("terms/policy") != 0:  # FCP counts only where it is the method, and no addition to it.
            other_terms.remove("fcp")
        return step.get("rate/usable") == 0 and not any(step.get(f"trained/{term}") for term in other_terms)

    return len(list(takewhile(is_wasted, reversed(metrics))))


def failures(metrics: Lines, sizes: Sizes) -> dict[str, str]:
    """Returns a warning for each failure that the metrics show, by its name. A missing metric gives none."""
    recent = metrics[-WINDOW:]
    found = _divergence(recent) | _poor_tasks(recent, sizes)

    for role in ("constructor", "solver", "reviewer"):
        cut_off = _mean(recent, f"rate/cut_off/{role}") or 0
        if cut_off >= CUT_OFF_LIMIT:
            found[f"cut_off/{role}"] = (
                f"{cut_off:.0%} of the {role}'s outputs are cut off at their limit. Raise prompts.{role}.max_tokens, "
                "or set prompts.thinking=false."
            )

    length, first_length = _mean(recent, "length/solver"), _mean(metrics[:WINDOW], "length/solver") or 0
    if length and length < max(MIN_SOLUTION_SHARE * sizes.solver_tokens, MIN_RATIO_TO_START * first_length):
        found["brief"] = (
            f"Solutions have only {length:.0f} tokens, from {first_length:.0f} at the start, and may have "
            f"{sizes.solver_tokens:,}: the solver hardly reasons. Check its examples, and objective.averaging."
        )

    unreadable = _mean(recent, "rate/unreadable") or 0
    if unreadable >= UNREADABLE_LIMIT:
        found["unreadable"] = (
            f"{unreadable:.0%} of the reviews have no readable score. Check the reviewer's template and pattern."
        )

    margin = _mean(recent, "review_margin")
    if margin is not None and margin < MIN_REVIEW_MARGIN:
        found["scores"] = (
            f"The reviewer's scores do not follow correctness: right answers get {margin:+.2f} against wrong ones. "
            "Unless selfplay.reviews is all, a run does not count them until they do. A teacher's warm-up can help."
        )

    found |= _misleading_reviews(recent)

    first = _mean(metrics[:WINDOW], "entropy")
    entropy = _mean(recent, "entropy")
    if first and entropy is not None and (entropy < MIN_RATIO_TO_START * first or entropy < MIN_ENTROPY):
        found["entropy"] = (
            f"Entropy is collapsing: {entropy:.2f} nats a token, from {first:.2f} at the start. The policy hardly "
            "explores any more. Lower optimizer.lr, or set objective.solver_kl."
        )

    clipped = _clipped_in_later_updates(recent) or 0
    if clipped >= CLIPPED_LIMIT:
        found["clipped"] = (
            f"Nearly everything is clipped: {clipped:.0%} of the tokens in a step's later updates. "
            "Lower objective.updates_per_step or optimizer.lr, or widen the clip."
        )
    return found


def _divergence(recent: Lines) -> dict[str, str]:
    found = {}
    if recent and recent[-1].get("diverged"):
        found["diverged"] = (
            f"The weights diverged in step {recent[-1]['step']}, and were not saved. Go on from the newest checkpoint "
            "with a lower optimizer.lr."
        )
    elif skipping := [line for line in recent if line.get("skipped_updates")]:
        found["diverged"] = (
            f"The run may have diverged: in {len(skipping)} of its last {len(recent)} step(s) a gradient was not "
            "finite, and its update was skipped. If that lasts, go on from an earlier checkpoint with a lower "
            "optimizer.lr."
        )
    if extreme := list(dict.fromkeys(key for line in recent for key in line if is_out_of_range(line[key]))):
        found["out_of_range"] = (
            f"{len(extreme)} metric(s) are not finite or beyond float32's range, such as "
            f"{', '.join(extreme[:MOST_NAMED])}. Check the size of your own rewards, and optimizer.lr."
        )
    return found


def _poor_tasks(recent: Lines, sizes: Sizes) -> dict[str, str]:
    found = {}
    duplicates = _mean(recent, "rate/duplicate")
    if duplicates and duplicates >= DUPLICATE_LIMIT * (1 - 1 / sizes.tasks):
        found["collapse"] = (
            f"{duplicates:.0%} of the tasks repeat another of their document: the constructor may be collapsing. "
            "Keep selfplay.replace_repeats on, and try objective.constructor_kl or a lower optimizer.lr."
        )

    invalid = _mean(recent, "rate/invalid") or 0
    if invalid >= INVALID_LIMIT:
        found["invalid"] = f"{invalid:.0%} of the tasks are invalid. Check the constructor's template and pattern."

    unsolved = _mean(recent, "rate/unsolved") or 0
    if unsolved >= max(LOWEST_UNSOLVED_LIMIT, (1 - MIN_MATCH_CHANCE) ** sizes.solutions):
        found["unsolvable"] = (
            f"{unsolved:.0%} of the valid tasks seem unsolvable: no solution matched, so they teach little. "
            "Check the solver's template, pattern and max_tokens."
        )

    if _mean(recent, "tokens/generated") == 0:  # Given solutions always match.
        return found
    accuracy = _mean(recent, "accuracy") or 0
    usable = _mean(recent, "rate/usable")
    if usable is not None and usable * max(2, sizes.tasks) < MIN_USABLE:
        found["unusable"] = (
            f"Only {usable:.0%} of the tasks are usable, that is, solved sometimes but not always. The others are "
            "invalid, too hard or trivial, and give the constructor no signal."
        )
        if accuracy >= TRIVIAL_LIMIT:
            found["trivial"] = f"{accuracy:.0%} of the solutions match, so the tasks are too easy. Try a harder corpus."
    return found


def _misleading_reviews(recent: Lines) -> dict[str, str]:
    found = {}
    revealing = _mean(recent, "rate/revealing") or 0
    if revealing >= REVEALING_LIMIT and _mean(recent, "trained/fcp"):
        found["revealing"] = (
            f"{revealing:.0%} of the critiques hold the target, so FCP may learn to copy it rather than to reason. "
            "Set selfplay.hide_target_from_fcp=true."
        )

    wrong_score = _mean(recent, "review_score/wrong") or 0
    if wrong_score >= WRONG_SCORE_LIMIT:
        found["lenient"] = (
            f"Wrong answers score {wrong_score:.2f} on average: the solver may be learning to please the reviewer. "
            "Read some reviews, and try objective.drop_unsolved=true or lower selfplay.score_weight_short and _long."
        )

    unsolved = _mean(recent, "advantage/unsolved") or 0
    if unsolved >= UNSOLVED_ADVANTAGE_LIMIT and _mean(recent, "trained/solver"):
        found["unmatched"] = (
            f"{unsolved:.0%} of the solver's advantage comes from tasks that nothing solved, where no match checks the "
            "scores. If those are noise, set objective.divide_by_deviation=false or objective.drop_unsolved=true."
        )
    return found


def _clipped_in_later_updates(lines: Lines) -> float | None:
    """Leaves out each step's first update, which never clips, unless the last step made no other."""
    last = lines[-1] if lines else {}
    later = [key for key in last if key.startswith("clipped/") and key != "clipped/update_1"]
    return _mean(lines, *later) if later else _mean(lines, "clipped")


def _mean(lines: Lines, *keys: str) -> float | None:
    values = [line[key] for line in lines for key in keys if is_in_range(line.get(key))]
    return fmean(values) if values else None
