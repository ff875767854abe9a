"""The known ways for self-play to fail, read off a run's last steps and put in plain words."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

WINDOW = 5  # steps
# A warning comes when the mean over the window reaches one of these limits.
DUPLICATE_LIMIT = 0.75
INVALID_LIMIT = 2 / 3
UNSOLVED_LIMIT = 0.8
CLIPPED_LIMIT = 0.8
CUT_OFF_LIMIT = 0.75
UNREADABLE_LIMIT = 2 / 3
REVEALING_LIMIT = 0.5
WRONG_SCORE_LIMIT = 0.6
UNSOLVED_ADVANTAGE_LIMIT = 0.75
# It also comes when the mean falls below one of these.
MIN_REVIEW_MARGIN = 0.05
MIN_USABLE = 0.02
MIN_ENTROPY = 0.01
MIN_ENTROPY_RATIO = 0.25  # to the entropy of the run's first steps

Lines = Sequence[dict[str, Any]]


def failures(metrics: Lines) -> dict[str, str]:
    """Returns a warning for each failure that the metrics show, by its name. A missing metric gives none."""
    recent = metrics[-WINDOW:]
    found = {}

    duplicates = _mean(recent, "rate/duplicate") or 0
    if duplicates >= DUPLICATE_LIMIT:
        found["collapse"] = (
            f"{duplicates:.0%} of the tasks repeat another of their document: the constructor may be collapsing. "
            "Try objective.constructor_kl, selfplay.repeat_penalty, or a lower optimizer.lr."
        )

    invalid = _mean(recent, "rate/invalid") or 0
    if invalid >= INVALID_LIMIT:
        found["invalid"] = f"{invalid:.0%} of the tasks are invalid. Check the constructor's template and pattern."

    unsolved = _mean(recent, "rate/unsolved") or 0
    if unsolved >= UNSOLVED_LIMIT:
        found["unsolvable"] = (
            f"{unsolved:.0%} of the valid tasks seem unsolvable: no solution matched, so they teach little. "
            "Check the solver's template, pattern and max_tokens."
        )

    usable = _mean(recent, "rate/usable")
    samples_nothing = _mean(recent, "tokens/generated") == 0  # Given solutions always match.
    if usable is not None and usable < MIN_USABLE and not samples_nothing:
        found["unusable"] = (
            f"Only {usable:.0%} of the tasks are usable, that is, solved sometimes but not always. The others are "
            "invalid, too hard or trivial, and give the constructor no signal."
        )

    cut_off = _mean(recent, "rate/cut_off") or 0
    if cut_off >= CUT_OFF_LIMIT:
        found["cut_off"] = (
            f"{cut_off:.0%} of the outputs are cut off at their limit. Raise max_tokens for the role whose "
            "rate/cut_off/<role> is high, or set prompts.thinking=false."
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
            "Warm it up with a teacher, or set selfplay.reviewer=none."
        )

    found |= _misleading_reviews(recent)

    first = _mean(metrics[:WINDOW], "entropy")
    entropy = _mean(recent, "entropy")
    if first and entropy is not None and (entropy < MIN_ENTROPY_RATIO * first or entropy < MIN_ENTROPY):
        found["entropy"] = (
            f"Entropy is collapsing: {entropy:.2f} nats a token, from {first:.2f} at the start. The policy hardly "
            "explores any more. Lower optimizer.lr, or set objective.solver_kl."
        )

    clipped = _clipped_in_later_updates(recent) or 0
    if clipped >= CLIPPED_LIMIT:
        found["clipped"] = (
            f"Nearly everything is clipped: {clipped:.0%} of the tokens in a step's later updates give no gradient. "
            "Lower objective.updates_per_step or optimizer.lr, or widen the clip."
        )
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
    values = [line[key] for line in lines for key in keys if isinstance(line.get(key), int | float)]
    return fmean(values) if values else None
