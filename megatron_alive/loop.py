"""The driver: documents, self-play, samples, update, publish, record."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from megatron_alive.actor.group import ActorGroup, Metrics
from megatron_alive.checkpoint.atomic import whole_folder
from megatron_alive.checkpoint.history import Checkpoints, Progress
from megatron_alive.config.schema import Config
from megatron_alive.errors import RunError, ServerError, UserError, collecting
from megatron_alive.experience import Live, Replay, Source
from megatron_alive.launch.processes import running
from megatron_alive.launch.site import Site, local_site, visible_gpus
from megatron_alive.launch.stop import Interrupted, Stop
from megatron_alive.plan.disk import disk_needs
from megatron_alive.preflight import Inputs, preflight
from megatron_alive.report.folder import RunFolder, read_metrics
from megatron_alive.report.terminal import example, say, step_line, warn
from megatron_alive.selfplay.metrics import selfplay_warnings

EXPORTED_STEP = ".exported"


def train(config: Config) -> Path:
    """Runs, or resumes, a training on this machine. Returns the run's folder."""
    return train_at(None, config)


def train_at(site: Site | None, config: Config, known_problems: Sequence[str] = ()) -> Path:
    problems = list(known_problems)
    with collecting(problems):
        site = site or local_site(config, visible_gpus())
    inputs = preflight(config, problems)
    assert site
    config = config.changed("run", steps=inputs.steps)
    folder = RunFolder(config)
    checkpoints = Checkpoints(config, folder.path, inputs.folder)
    with folder.locked(), Stop(site.ends_at, disk_needs(config, inputs.model).one_checkpoint) as stop:
        if _is_finished(config, inputs, folder, checkpoints):
            say(f"The run in {folder.path} has finished. Raise run.steps to go on, or choose another run.dir.")
            return folder.path
        checkpoints.check_disk(inputs.model)
        if corpus := inputs.corpus:
            empty = f" ({corpus.empty_records} empty ones skipped)" * bool(corpus.empty_records)
            say(f"{len(corpus)} chunks from {corpus.records} documents{empty}. No teacher, so no warm-up.")
        say(f"Starting {config.parallel.processes} rank(s) and {len(site.servers)} server(s); see {folder.path}/logs")
        with running(config, inputs, site, folder.path, stop.check) as (actors, servers):
            say(f"Training {config.model.path} with {actors.info[0].kernels}.")
            progress = checkpoints.resume(actors)
            if progress.step:
                say(f"Resuming after step {progress.step}.")
            folder.begin(progress.step, inputs.fingerprints)
            source = Replay(config, inputs) if config.run.replay else Live(config, inputs, actors, servers, stop.check)
            _run_steps(config, progress, source, actors, checkpoints, folder, stop)
            with whole_folder(folder.path / "hf") as export:
                actors.call("export", export)
                (export / EXPORTED_STEP).write_text(str(config.run.steps))
    episodes = "" if config.run.replay else " episodes/,"
    say(f"Results are in {folder.path}: metrics.jsonl,{episodes} and the model in hf/.")
    return folder.path


def _run_steps(
    config: Config,
    progress: Progress,
    source: Source,
    actors: ActorGroup,
    checkpoints: Checkpoints,
    folder: RunFolder,
    stop: Stop,
) -> None:
    steps, shown = config.run.steps, None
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
                metrics = batch.metrics | actors.train(batch.samples, step)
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
            checkpoints.after_step(actors, progress)
    except Interrupted as interruption:
        say(f"Saving step {progress.step} and stopping: {interruption}.")
        checkpoints.save(actors, progress)
        raise
    except ServerError:
        checkpoints.save(actors, progress)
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
    gap, bound = metrics["logprob_gap"], config.rollout.max_logprob_gap
    if gap is None or gap <= bound or config.run.replay:
        return
    causes = "rounding in bfloat16 (raise the bound, and set objective.importance_weights)"
    if gap > 0.25:
        causes = "the servers have other weights, or serve another model (check rollout.urls and rollout.arguments)"
    raise RunError(
        f"Step {step}: vLLM's and Megatron's log-probabilities differ by {gap:.3g} nats a token, past "
        f"rollout.max_logprob_gap ({bound:g}). The step was not saved. The likely cause: {causes}."
    )


def _is_finished(config: Config, inputs: Inputs, folder: RunFolder, checkpoints: Checkpoints) -> bool:
    """Also refuses to go on from an earlier run in the folder where that would be wrong, or lose its results."""
    changes, saved = folder.changes(inputs.fingerprints), checkpoints.newest_step()
    marker = folder.path / "hf" / EXPORTED_STEP
    exported = int(marker.read_text()) if marker.exists() else 0
    if inputs.folder.is_relative_to(folder.path / "hf") or inputs.folder.is_relative_to(folder.path / "checkpoints"):
        raise UserError(
            f"model.path is inside run.dir ({folder.path}), where it would be replaced. Choose another run.dir."
        )
    if changes and (saved or exported):
        if not config.run.accept_changes:
            advice = "Choose another run.dir, or set run.accept_changes=true to resume all the same."
            raise UserError(f"{folder.path} holds a run that differs from this one. {advice}", *changes)
        for change in changes:
            warn(change)
    if saved > config.run.steps or exported > config.run.steps:
        raise UserError(f"run.steps is {config.run.steps}, but {folder.path} has reached step {max(saved, exported)}.")
    if saved < exported < config.run.steps:
        raise UserError(
            f"{folder.path} finished at step {exported} without a checkpoint, so it cannot go on. "
            f"Choose another run.dir; model.path={folder.path / 'hf'} starts from its weights."
        )
    if read_metrics(folder.path) and not (saved or exported):
        warn("The earlier attempt in this folder saved no checkpoint. Starting again; its records move to logs/.")
    return exported == config.run.steps
