"""Which charts a report has, in which order, and what it says in place of one that it cannot draw."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from megatron_alive.report import charts
from megatron_alive.report.charts import Chart
from megatron_alive.report.reading import Run

MOST_PARTS = 12  # of one role's reward


class Curve(NamedTuple):
    metric: str
    title: str
    note: str
    is_percent: bool = False
    is_noisy: bool = True
    # Says why a run lacks the metric. Without a reason, a curve that no run has is left out in silence.
    why_absent: Callable[[Run], str] | None = None


def _kl_curve(term: str) -> Curve:
    setting = f"objective.{term}_kl"

    def why_absent(run: Run) -> str:
        if run.settings.get(setting):
            return "the term had no samples, or the run is older than this metric"
        return f"{setting} is 0, and KL is measured only where it is part of the loss"

    note = "To the starting weights, in nats a token."
    return Curve(f"kl/{term}", f"{term.capitalize()} KL", note, why_absent=why_absent)


def _length_curve(role: str) -> Curve:
    return Curve(f"length/{role}", f"{role.capitalize()} output length", "Mean tokens.", why_absent=_why_no_length)


def _why_no_length(run: Run) -> str:
    has_lengths = any(key.startswith("length/") for key in run.metrics[-1])
    if run.total("tokens/generated") and not has_lengths:
        return "the run is older than this metric"
    return ""


def _why_no_fcp(_run: Run) -> str:
    return "this term was not trained"


PAPER = [
    Curve("reward/constructor", "Constructor reward", "High when tasks are hard but solvable."),
    Curve("entropy", "Entropy", "Nats a sampled token."),
    Curve("loss/fcp", "FCP loss", "Of a solution, given its critique.", why_absent=_why_no_fcp),
]
LEARNING = [Curve("accuracy", "Training accuracy", "On the constructor's tasks, which move.", is_percent=True)]
REWARDS = [
    Curve("reward/solver", "Solver reward", "It may stay flat if tasks get harder as the solver learns."),
    Curve("review_score", "Review score", "The paper's solver reward adds it, weighted, to accuracy."),
    Curve("rate/usable", "Usable tasks", "Solved sometimes but not always, of all constructions.", is_percent=True),
]
TASKS = [
    Curve("rate/invalid", "Invalid tasks", "Of all constructions.", is_percent=True),
    Curve("rate/unsolved", "Unsolved tasks", "Valid, but no solution matched.", is_percent=True),
    Curve("rate/duplicate", "Repeated tasks", "The same span as another of their document.", is_percent=True),
    Curve("review_margin", "Scores against correctness", "Right answers' mean score, less wrong ones'."),
    Curve("review_score/wrong", "Scores of wrong answers", "A rise may mean that the reviewer is fooled."),
    Curve("rate/revealing", "Critiques that hold the target", "As FCP's prompt has them.", is_percent=True),
    Curve("advantage/unsolved", "Advantage without a match", "The solver's, from unsolved tasks.", is_percent=True),
    Curve("agreement", "Agreement of the votes", "The fraction that a problem's target got.", is_percent=True),
    Curve("retry/accuracy", "Second attempts", "That match, after the critique of a wrong solution.", is_percent=True),
    Curve("reward/reviewer", "Right verdicts", "Of the reviews that exact match can judge.", is_percent=True),
    Curve("kl/sdpo", "KL to the slow copy", "Which has a hint, in nats a token."),
    Curve("loss/distill", "Distillation loss", "Of the teacher's reviews."),
    Curve("loss/sft", "SFT loss", "Of matching or given solutions."),
]
OUTPUTS = [
    _length_curve("constructor"),
    _length_curve("solver"),
    _length_curve("reviewer"),
    Curve("rate/cut_off", "Outputs cut off", "At their role's limit.", is_percent=True),
    Curve("rate/unanswered", "Solutions without an answer", "The solver's pattern found none.", is_percent=True),
    Curve("rate/unreadable", "Unreadable reviews", "The reviewer's pattern found no score.", is_percent=True),
]
UPDATE = [
    Curve("lr", "Learning rate", "As the schedule set it.", is_noisy=False),
    _kl_curve("constructor"),
    _kl_curve("solver"),
    Curve("grad_norm", "Gradient norm", "Before clipping."),
    Curve("clipped", "Clipped tokens", "Of those with an advantage.", is_percent=True),
    Curve("logprob_gap", "Gap between vLLM and Megatron", "Nats a token."),
    Curve("experts/max_load", "Expert load", "The busiest expert's tokens, over the mean."),
    Curve("experts/unused", "Unused experts", "Those that got no token.", is_percent=True),
]
SKIPPED = Curve("skipped_updates", "Skipped updates", "Their gradient was not finite.", is_noisy=False)
TIME = [
    Curve("seconds/step", "Seconds a step", "Without saving or evaluating."),
    Curve("idle/trainer", "Idle trainer", "The share of a step in which it waits for rollouts.", is_percent=True),
    Curve("idle/servers", "Idle servers", "The share of a step in which they have no request.", is_percent=True),
    Curve("staleness/mean", "Lag", "Steps between a token's weights and the trainer's."),
]


def draw_sections(runs: Sequence[Run]) -> dict[str, list[Chart]]:
    """Returns the charts under each heading."""
    eval_sets = dict.fromkeys(name for run in runs for name in run.scores())
    sections = {
        "The paper's three curves": _draw(runs, PAPER),
        "Is it learning?": [charts.evaluation(runs, name) for name in eval_sets] + _draw(runs, LEARNING),
        "Rewards": _draw(runs, REWARDS) + _draw_parts(runs, "solver") + _draw_parts(runs, "constructor"),
        "Tasks and reviews": _draw(runs, TASKS),
        "Outputs": _draw(runs, OUTPUTS),
        "The update": _draw(runs, UPDATE),
        "Time": _draw(runs, TIME),
    }
    if any(run.total(SKIPPED.metric) for run in runs):
        sections["The update"] += _draw(runs, [SKIPPED])
    if any(run.without_parent().total("seconds/step") for run in runs):
        sections["Time"].append(charts.time_spent(runs))
    return sections


def _draw(runs: Sequence[Run], curves: Sequence[Curve]) -> list[Chart]:
    """Returns the charts of the curves that some run has, and after them the reasons for those that none has."""
    drawn = []
    undrawn = []
    for curve in curves:
        absences = " ".join(filter(None, [_explain_absences(runs, curve), _explain_gaps(runs, curve)]))
        if any(run.has(curve.metric) for run in runs):
            chart = charts.curve(runs, curve.metric, curve.title, curve.note, curve.is_percent, curve.is_noisy)
            chart.absences = absences
            drawn.append(chart)
        elif absences:
            undrawn.append(Chart(curve.title, absences=absences))
    return drawn + undrawn


def _explain_absences(runs: Sequence[Run], curve: Curve) -> str:
    """Returns a sentence for each reason why runs lack this curve in the steps that they took themselves."""
    if curve.why_absent is None:
        return ""
    names_by_reason: dict[str, list[str]] = {}
    for run in runs:
        own = run.without_parent()
        if own.metrics and not own.has(curve.metric) and (reason := curve.why_absent(own)):
            name = f"{run.name} after its branch" if run.has(curve.metric) else run.name
            names_by_reason.setdefault(reason, []).append(name)
    sentences = []
    for reason, names in names_by_reason.items():
        whose = "" if names == [run.name for run in runs] else f" for {', '.join(names)}"
        sentences.append(f"No curve{whose}: {reason}.")
    return " ".join(sentences)


def _explain_gaps(runs: Sequence[Run], curve: Curve) -> str:
    """Returns a sentence for each run that has values which no axis can hold."""
    sentences = []
    for run in runs:
        if steps := run.steps_out_of_range(curve.metric):
            whose = f" of {run.name}" if len(runs) > 1 else ""
            sentences.append(f"{len(steps):,} value(s){whose} are out of range, the first at step {steps[0]}.")
    return " ".join(sentences)


def _draw_parts(runs: Sequence[Run], role: str) -> list[Chart]:
    """Draws each named part of a role's reward."""
    prefix = f"reward/{role}/"
    keys = dict.fromkeys(key for run in runs for line in run.metrics for key in line)
    parts = [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]
    title = f"{role.capitalize()} reward"
    curves = [Curve(prefix + part, f"{title}: {part}", "The mean of this part.") for part in parts[:MOST_PARTS]]
    drawn = _draw(runs, curves)
    if len(parts) > MOST_PARTS:
        absences = f"The first {MOST_PARTS} of {len(parts):,} parts are drawn. metrics.jsonl has them all."
        drawn.append(Chart(f"{title}: other parts", absences=absences))
    return drawn
