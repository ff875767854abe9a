"""The line that a run prints after each step."""

import sys

from tqdm import tqdm

COLUMNS = {
    "accuracy": "accuracy {:.0%}",
    "reward/constructor": "constructor reward {:.2f}",
    "review_score": "review {:.2f}",
    "reviewer/trust": "trust {:.2f}",
    "rate/invalid": "invalid {:.0%}",
    "loss/fcp": "fcp loss {:.2f}",
    "loss/distill": "distill loss {:.2f}",
    "loss/sft": "sft loss {:.2f}",
    "kl/sdpo": "sdpo KL {:.3f}",
    "teacher/tokens": "teacher {:,} tokens",
    "grad_norm": "grad {:.3g}",
    "clipped": "clipped {:.0%}",
    "logprob_gap": "gap {:.0e}",
    "seconds/step": "{:.0f} s",
}


def step_line(step: int, steps: int, metrics: dict[str, float | None]) -> str:
    shown = {key: value for key, value in metrics.items() if value is not None}
    if not metrics.get("trained/fcp"):
        shown.pop("loss/fcp", None)
    columns = [f"step {step}/{steps}"]
    columns += [form.format(shown[key]) for key, form in COLUMNS.items() if key in shown]
    if not sys.stderr.isatty():  # A batch job's log has no progress bar to show the time left.
        seconds_left = (steps - step) * (metrics.get("seconds/step") or 0)
        columns.append(f"{tqdm.format_interval(seconds_left)} left")
    return " | ".join(columns)
