"""The driver: documents, self-play, samples, update, publish, record."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from megatron_alive import warmup
from megatron_alive.actor.group import Metrics
from megatron_alive.checkpoint.atomic import whole_folder
from megatron_alive.checkpoint.history import Checkpoints, Progress
from megatron_alive.checkpoint.manifest import EXPORTED_STEP
from megatron_alive.config.phases import warmup_steps
from megatron_alive.config.schema import Config
from megatron_alive.errors import RunError, ServerError, collecting
from megatron_alive.experience import open_source
from megatron_alive.launch.site import Site, local_site, visible_gpus
from megatron_alive.launch.stop import Interrupted, Stop
from megatron_alive.plan.disk import disk_needs
from megatron_alive.policy import Policy, learners, running_policies, train_policies
from megatron_alive.preflight import Inputs, preflight
from megatron_alive.report.earlier import is_finished
from megatron_alive.report.folder import RunFolder
from megatron_alive.report.terminal import example, say, step_line, warn
from megatron_alive.selfplay.metrics import selfplay_warnings
from megatron_alive.teacher.staged import Staged


def train(config: Config) -> Path:
    """Runs, or resumes, a training on this machine. Returns the run's folder."""
    return train_at(None, config)


def train_at(site: Site | None, config: Config, known_problems: Sequence[str] = ()) -> Path:
    problems = list(known_problems)
    with collecting(problems):
        site = site or local_site(config, visible_gpus())
    inputs = preflight(config, problems)
    assert site
    config, folder = inputs.config, RunFolder(inputs.config)
    checkpoints, stage = Checkpoints(config, folder.path), None if config.run.replay else config.teacher.stage
    with folder.locked(), Stop(site.ends_at, disk_needs(config, inputs.model).one_checkpoint) as stop:
        if is_finished(inputs, folder, checkpoints.newest_step()):
            say(f"The run in {folder.path} has finished. Raise run.steps to go on, or choose another run.dir.")
            return folder.path
        checkpoints.check_disk(inputs.model)
        if stage == "train":
            Staged(config, folder.path).check_reviewed(checkpoints.newest_step())
        _introduce(inputs, site, folder.path)
        with running_policies(inputs, site, folder.path, stop.check) as policies:
            if stage == "generate":
                folder.write_config(inputs.fingerprints)
                warmup.generate(config, policies, folder.path, stop.check)
                return folder.path
            say(f"Training {config.model.path} with {learners(policies)[''][0].info[0].kernels}.")
            progress = checkpoints.resume(learners(policies))
            if progress.step:
                say(f"Resuming after step {progress.step}.")
            folder.begin(progress.step, inputs.fingerprints)
            _run_steps(config, progress, policies, checkpoints, folder, stop)
            for name, (actors, _) in reversed(learners(policies).items()):
                with whole_folder(folder.path / name / "hf") as export:
                    actors.call("export", export)
                    (export / EXPORTED_STEP).write_text(str(config.run.steps))
    episodes = "" if config.run.replay else " episodes/,"
    say(f"Results are in {folder.path}: metrics.jsonl,{episodes} and the model in hf/.")
    return folder.path


def _introduce(inputs: Inputs, site: Site, run: Path) -> None:
    config = inputs.config
    for index in inputs.corpus.indexes if inputs.corpus else ():
        summary, left_out = index.summary, index.source.listing.left_out
        empty = f", and {summary.empty:,} empty" * bool(summary.empty)
        say(f"{index.source.name}: {summary.documents:,} documents{empty}.")
        if left_out:
            warn(f"{len(left_out)} file(s) of it are left out; `alive corpus --stats` says why.")
    if inputs.corpus:
        none = "No warm-up in this recipe." if config.teacher.model else "No teacher, so no warm-up."
        say(f"The teacher reviews the first {steps} step(s)." if (steps := warmup_steps(config)) else none)
    say(f"Starting {config.parallel.processes} rank(s) and {len(site.servers)} server(s); see {run}/logs")


def _run_steps(
    config: Config, progress: Progress, policies: list[Policy], checkpoints: Checkpoints, folder: RunFolder, stop: Stop
) -> None:
    source, steps, shown = open_source(config, policies, folder.path, stop.check), config.run.steps, None
    try:
        if progress.step < steps:
            source.publish(progress.step)
        remaining = range(progress.step + 1, steps + 1)
        for step in tqdm(remaining, initial=progress.step, total=steps, unit="step", leave=False, disable=None):
            stop.save_seconds = checkpoints.save_seconds or stop.save_seconds
            stop.check_before_step()
            seconds: Metrics = {}
            with _timed(seconds, "selfplay"):
                batch = source.gather(progress)
            with _timed(seconds, "update"):
                metrics = batch.metrics | train_policies(policies, batch.samples, step)
            _check_gap(config, step, metrics)
            progress = Progress(step, progress.documents + batch.documents)
            try:
                with _timed(seconds, "publish"):
                    stop.check()
                    source.publish(step)
            finally:  # The step is trained, so it is recorded even if no server takes its weights.
                seconds["seconds/step"] = stop.step_seconds = sum(filter(None, seconds.values()))
                metrics |= seconds
                folder.record(step, metrics, batch.episodes, batch.samples)
                say(step_line(step, steps, metrics))
            for warning in selfplay_warnings(metrics):
                warn(warning)
            shown = example(batch.episodes) or shown
            checkpoints.after_step(progress)
    except Interrupted as interruption:
        say(f"Saving step {progress.step} and stopping: {interruption}.")
        checkpoints.save(progress)
        raise
    except ServerError:
        checkpoints.save(progress)
        raise
    if shown:
        say(f"\nOne of the last tasks:\n{shown}\n")


@contextmanager
def _timed(seconds: Metrics, phase: str) -> Iterator[None]:
    start = time.monotonic()
    try:
        yield
    finally:
        seconds[f"seconds/{phase}"] = time.monotonic() - start


def _check_gap(config: Config, step: int, metrics: Metrics) -> None:
    """A replay's recorded log-probabilities may be any model's, so only a live run is stopped."""
    gaps = [value for key, value in metrics.items() if key.endswith("logprob_gap") and value is not None]
    gap, bound = max(gaps, default=0), config.rollout.max_logprob_gap
    if not gap > bound or config.run.replay:  # NaN comes with a skipped update, which has a limit of its own.
        return
    causes = "rounding in bfloat16 (raise the bound, and set objective.importance_weights)"
    if gap > 0.25:
        causes = "the servers have other weights, or serve another model (check rollout.urls and rollout.arguments)"
    raise RunError(
        f"Step {step}: vLLM's and Megatron's log-probabilities differ by {gap:.3g} nats a token, past "
        f"rollout.max_logprob_gap ({bound:g}). The step was not saved. The likely cause: {causes}."
    )
