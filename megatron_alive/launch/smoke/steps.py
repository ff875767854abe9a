"""The real steps of a smoke test: their settings, and what their metrics say about the real run."""

from collections.abc import Iterator
from statistics import fmean

from megatron_alive.config.keys import with_values
from megatron_alive.config.schema import Config, PromptsConfig, RolloutConfig, SelfPlayConfig
from megatron_alive.config.variants import resolve
from megatron_alive.launch.smoke.verdict import Check
from megatron_alive.records.failures import MIN_REVIEW_MARGIN, Lines, Sizes, failures, steps_without_usable_task

# The first step after a start also compiles kernels, so only a second one shows the speed. The third is resumed.
STEPS = 3
QUESTIONS = 8  # held-out documents, and questions of each benchmark
NO_BOUND = 1e9
# Rounding leaves a smaller gap than these, in nats a token.
USUAL_GAP = {"float32": 1e-3, "bfloat16": 0.1}
FULL_GPU = 0.95
ROLES = ("constructor", "solver", "reviewer")
GAP_REMEDY = (
    "The servers do not compute what the trainer does. Check rollout.arguments and rollout.urls, and that both sides "
    "have the versions of the project's lock."
)


def rehearsals(config: Config) -> tuple[Config, Config]:
    """Returns two runs in the same folder: one that saves and stops, and one that resumes it for a last step."""
    last = min(STEPS, config.run.steps) if config.run.replay else STEPS
    changes: dict[str, object] = {
        "teacher.warmup_steps": min(1, resolve(config).phases.warmup_steps),
        "objective.turns": (1, 1) if config.objective.turns else None,  # Each model gets a step.
        # These steps are too few for the reviewer to earn trust, and the longest steps are those with every review.
        "selfplay.reviews": "all",
        "eval.heldout_documents": min(QUESTIONS, config.eval.heldout_documents),
        "eval.limit": min(QUESTIONS, config.eval.limit or QUESTIONS),
        # Any other schedule would depend on the number of steps, which differs between the two.
        "optimizer.schedule": "constant",
        # The verdict judges the gap and the usable tasks itself, from the steps' metrics.
        "rollout.max_logprob_gap": NO_BOUND,
    }
    changes |= {"run.patience": 0, "run.tokens": 0, "run.branch_from": "", "run.wandb": "", "run.profile_steps": ()}
    changes |= {"eval.every": 0, "eval.stop_on_decline": False}
    changes |= {"checkpoint.minutes": 0, "checkpoint.keep": 1, "checkpoint.snapshot_every": 0}
    first = with_values(config, changes | {"run.steps": max(1, last - 1), "checkpoint.every": last})
    return first, with_values(first, {"run.steps": last, "checkpoint.every": 0})


def judge_steps(config: Config, metrics: Lines, gpu_bytes: int, ran_short: bool) -> Iterator[tuple[str, Check]]:
    """Yields the checks of the steps so far. `config` is the real run's, and `gpu_bytes` is 0 without a GPU."""
    yield "steps", _updates(metrics)
    yield "peak memory", _peak_memory(metrics, gpu_bytes, ran_short, adapts=config.actor.recompute == "auto")
    if config.run.replay:
        for point in ("gap", "lengths", "usable tasks", "reviewer's margin"):
            yield point, Check("not run", "a replay generates nothing")
        return
    warnings = failures(metrics, Sizes.of(config.selfplay, config.prompts))
    self_play = metrics[min(1, resolve(config).phases.warmup_steps) :]
    yield "gap", _gap(metrics, config.rollout, config.model.dtype)
    yield "lengths", _lengths(metrics, config.prompts, warnings)
    yield "usable tasks", _usable_tasks(self_play, warnings)
    yield "reviewer's margin", _margin(self_play, config.selfplay, warnings)


def _updates(metrics: Lines) -> Check:
    if skipped := sum(_values(metrics, "skipped_updates")):
        remedy = "Look for broken weights, or a failing GPU. To rule out the libraries, try actor.kernels=torch."
        return Check("FAILED", f"{skipped:.0f} update(s) had a gradient that is not finite", remedy)
    seconds = ", ".join(f"{step['seconds/step']:,.1f}" for step in metrics)
    return Check("ok", f"{len(metrics)} step(s), of {seconds} s")


def _peak_memory(metrics: Lines, gpu_bytes: int, ran_short: bool, adapts: bool) -> Check:
    peak = max(value for step in metrics for key, value in step.items() if key.endswith("peak_gb"))
    if not gpu_bytes:
        return Check("ok", f"{peak:.1f} GB on the fullest rank")
    found = f"{peak:.1f} GB on the fullest rank, of {gpu_bytes / 1e9:.0f} GB"
    if ran_short:
        return Check("warning", found, "It ran short, and went on in less memory. The real run will have to do so too.")
    if peak * 1e9 > FULL_GPU * gpu_bytes and not adapts:
        return Check("warning", found, "Longer rows may not fit. Set actor.recompute=auto, or lower actor.row_tokens.")
    return Check("ok", found)


def _gap(metrics: Lines, rollout: RolloutConfig, dtype: str) -> Check:
    gaps = [value for step in metrics for key, value in step.items() if key.endswith("logprob_gap") and value]
    if not gaps:
        return Check("not run", "no step trained on what the servers sampled")
    gap, bound, usual = max(gaps), rollout.max_logprob_gap, USUAL_GAP[dtype]
    found = f"{gap:.2g} nats a token between vLLM's and Megatron's log-probabilities"
    if gap > bound:
        remedy = GAP_REMEDY if gap > usual else "That is only rounding. Raise the bound."
        return Check("FAILED", f"{found}, past rollout.max_logprob_gap ({bound:g})", remedy)
    if gap <= usual:
        return Check("ok", found)
    if rollout.max_staleness:
        return Check("warning", found, "Samples that lag can explain that. If not, try rollout.max_staleness=0.")
    if rollout.quantization == "fp8":
        return Check("warning", found, "FP8 weights can explain that. If not, try rollout.quantization=none.")
    # In bfloat16 an MoE's tokens can go to other experts, so a large gap may still be rounding.
    return Check("FAILED" if dtype == "float32" else "warning", found, GAP_REMEDY)


def _lengths(metrics: Lines, prompts: PromptsConfig, warnings: dict[str, str]) -> Check:
    parts = []
    for role in ROLES:
        if lengths := _values(metrics, f"length/{role}"):
            cut_off = fmean(_values(metrics, f"rate/cut_off/{role}") or [0])
            limit = prompts.responder(role).max_tokens
            parts.append(f"{role} {fmean(lengths):,.0f} of {limit:,} tokens ({cut_off:.0%} cut off)")
    return _ok_unless(", ".join(parts), warnings, "brief", *(f"cut_off/{role}" for role in ROLES))


def _usable_tasks(self_play: Lines, warnings: dict[str, str]) -> Check:
    if not _values(self_play, "rate/usable"):
        return Check("not run", "these steps made no tasks")
    valid, usable = 1 - fmean(_values(self_play, "rate/invalid")), fmean(_values(self_play, "rate/usable"))
    found = f"{valid:.0%} of the tasks valid, {usable:.0%} usable"
    causes = ("invalid", "unsolvable", "trivial", "collapse", "unusable")
    if steps_without_usable_task(self_play) < len(self_play):
        return _ok_unless(found, warnings, *causes)
    advice = [warnings[cause] for cause in causes if cause in warnings]
    remedy = " ".join([*advice, "`alive play` shows what each role writes."])
    return Check("FAILED", f"{found}: with no usable task, the run would learn nothing", remedy)


def _margin(self_play: Lines, settings: SelfPlayConfig, warnings: dict[str, str]) -> Check:
    if settings.reviewer == "none":
        return Check("not run", "the recipe has no reviewer")
    margins = _values(self_play, "review_margin")
    if not margins:
        found = "no step had readable scores of both right and wrong answers"
        return Check("warning", found, warnings.get("unreadable", ""))
    found = f"right answers score {fmean(margins):+.2f} against wrong ones"
    if fmean(margins) >= MIN_REVIEW_MARGIN:
        return Check("ok", found)
    if settings.reviews == "all":
        return Check("warning", found, "Such scores are noise in the rewards. Set selfplay.reviews=trusted.")
    return Check("warning", found, "The run counts reviews only once they are better. A teacher's warm-up can help.")


def _ok_unless(found: str, warnings: dict[str, str], *names: str) -> Check:
    remedy = " ".join(warnings[name] for name in names if name in warnings)
    return Check("warning" if remedy else "ok", found, remedy)


def _values(metrics: Lines, key: str) -> list[float]:
    return [step[key] for step in metrics if step.get(key) is not None]
