"""`alive train`: checks a run, starts its processes, resumes it, runs the loop, and exports."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from megatron_alive.base.errors import GaveUp, Interrupted, MustRestart, PluginError, RankError, RunError, collecting
from megatron_alive.base.stop import Stop
from megatron_alive.base.terminal import forgiving_output, say, warn
from megatron_alive.config.phases import warmup_steps
from megatron_alive.config.schema import Config
from megatron_alive.driver import warmup
from megatron_alive.driver.branching import start_branch
from megatron_alive.driver.checkpoints import Checkpoints, check_disk
from megatron_alive.driver.earlier_run import check_earlier_run
from megatron_alive.driver.heldout_scores import HeldOutScores
from megatron_alive.driver.inputs import Inputs
from megatron_alive.driver.kept_models import keep_models
from megatron_alive.driver.loop import Loop
from megatron_alive.driver.modes import choose_mode
from megatron_alive.driver.periodic_eval import PeriodicEvaluation
from megatron_alive.driver.policies import Policies
from megatron_alive.driver.preflight import preflight, settled
from megatron_alive.driver.probing import probe_endpoint
from megatron_alive.driver.processes import running_policies
from megatron_alive.driver.resuming import resume
from megatron_alive.driver.rollouts import Rollouts
from megatron_alive.driver.staged_warmup import StagedWarmup
from megatron_alive.evaluation.exposure import TRAINED_ON
from megatron_alive.plan.disk import disk_needs
from megatron_alive.process.machine import cpu_has_bfloat16, visible_gpus
from megatron_alive.process.placement import Placement, local_placement
from megatron_alive.records.budget import Budget
from megatron_alive.records.failures import steps_without_usable_task
from megatron_alive.records.folder import RunFolder
from megatron_alive.records.lock import locked_run
from megatron_alive.records.parent import parent_to_branch_from
from megatron_alive.records.recorder import Recorder, archive_attempt, record_failed_input, rewind
from megatron_alive.records.saved_config import write_config


@forgiving_output()
def train(config: Config) -> Path:
    """Runs, or resumes, a training on this machine. Returns the run's folder."""
    return train_at(None, config)


def train_at(
    placement: Placement | None, config: Config, known_problems: Sequence[str] = (), is_rehearsal: bool = False
) -> Path:
    """Trains on a Slurm job's placement, or else on this machine. `known_problems` are reported with any others.

    A rehearsal's weights are thrown away, so it writes no `hf/`, and does not save when it is stopped.
    """
    config, problems = settled(config), list(known_problems)
    with collecting(problems):
        placement = placement or local_placement(config, visible_gpus())
    inputs = replace(preflight(config, problems), is_rehearsal=is_rehearsal)
    assert placement

    folder = RunFolder(config.run.dir)
    config = inputs.config
    budget = Budget(config.run.steps, config.run.tokens)
    disk = disk_needs(config, inputs.policy.architecture)
    with locked_run(folder), Stop(placement.ends_at, disk.one_checkpoint) as stop:
        if parent := parent_to_branch_from(config.run):
            start_branch(inputs, parent, folder)
        check_earlier_run(inputs, folder, budget)
        if folder.is_finished(budget):
            say(f"The run in {folder.path} has finished. Raise run.steps to go on, or choose another run.dir.")
            return folder.path
        check_disk(folder, disk)
        if config.teacher.stage == "train":
            StagedWarmup(config, folder).check_reviewed(folder.saved_step())

        for name, endpoint in choose_mode(config).endpoints(folder.saved_step()).items():
            probe_endpoint(name, endpoint, stop)

        inputs = keep_models(inputs, folder)
        _introduce(inputs, folder, placement.sharing.on_gpu)
        step = _train_despite_running_out(inputs, placement, folder, stop)
    if step is None:
        return folder.path
    episodes = f" {folder.episodes.name}/," if folder.episodes.exists() else ""
    say(
        f"Results are in {folder.path}: {folder.metrics.name},{episodes} and the model in {folder.export.name}/. "
        "`alive report` draws them."
    )
    _conclude(folder, step, is_exported=True)
    return folder.path


def _train_despite_running_out(inputs: Inputs, placement: Placement, folder: RunFolder, stop: Stop) -> int | None:
    """Starts all processes again after a rank has run out of memory, for as long as they can do with less."""
    while True:
        try:
            return _train(inputs, placement, folder, stop)
        except MustRestart as error:
            origin = f"after step {folder.saved_step()}" if folder.saved_step() else "from the start"
            warn(f"{error}\nRestarting the run's processes, to go on {origin} in less memory.")
            stop.check()


def _train(inputs: Inputs, placement: Placement, folder: RunFolder, stop: Stop) -> int | None:
    """Returns the step that it has exported, or None after a rehearsal or the generating of a staged warm-up."""
    config = inputs.config
    with running_policies(inputs.models, placement, folder, stop, choose_mode(config).max_logprob_gap) as policies:
        if config.teacher.stage == "generate":
            warmup.generate(inputs, policies, folder, stop)
            return None
        assert policies.main.actor
        say(f"Training {config.model.path} with {policies.main.actor.ranks.kernels}.")
        with open_loop(inputs, policies, folder, stop) as loop:
            _run(loop, folder)
        if loop.recorder.last_example:
            say(f"\nOne of the last tasks:\n{loop.recorder.last_example}\n")
        if inputs.is_rehearsal:
            return None
        asyncio.run(loop.export())
    return loop.rollouts.progress.step


def _run(loop: Loop, folder: RunFolder) -> None:
    """Runs the loop. If that stops early, it says what the folder now holds."""
    try:
        asyncio.run(loop.run())
    except (Interrupted, RunError, PluginError) as error:
        if isinstance(error, PluginError) and error.arguments:
            record_failed_input(folder, error.arguments)
            say(f"The whole input on which your function failed is in {folder.failed_input}.")
        if warning := folder.stale_export_warning():
            warn(warning)
        if not (loop.policies.can_save or isinstance(error, RankError)):
            say(_way_back(folder))
        if isinstance(error, GaveUp):
            _conclude(folder, loop.rollouts.progress.step, is_exported=False)
        raise


def _way_back(folder: RunFolder) -> str:
    if not folder.saved_step():
        return "There is no sound checkpoint, so the same command with other settings starts again."
    return (
        f"The last sound checkpoint is of step {folder.saved_step()}. To go on from it, repeat the command with "
        "other settings and run.accept_changes=true."
    )


def _conclude(folder: RunFolder, step: int, is_exported: bool) -> None:
    if is_exported and steps_without_usable_task(folder.read_metrics()) == step:
        warn("No step of this run had a usable task, so the model has had nothing to learn from.")
    for line in HeldOutScores(folder).closing_lines(step, is_exported):
        say(line)


@contextmanager
def open_loop(inputs: Inputs, policies: Policies, folder: RunFolder, stop: Stop) -> Iterator[Loop]:
    """Resumes from the newest checkpoint, if there is one, and chooses the loop's components."""
    config = inputs.config
    resumed = resume(config, folder, policies)
    step = resumed.progress.step
    if resumed.save_seconds:
        stop.save_seconds = resumed.save_seconds
    if step:
        say(f"Resuming after step {step}.")
    else:
        archive_attempt(folder)
    write_config(folder, config, inputs.fingerprints)
    rewind(folder, step)

    source = choose_mode(config).open_source(inputs, policies, folder, stop)
    budget = Budget(config.run.steps, config.run.tokens)
    rollouts = Rollouts(source, policies, config.rollout.max_staleness, budget, resumed, stop)
    checkpoints = Checkpoints(config.checkpoint, folder, policies, stop, step)
    with closing(Recorder(folder, config)) as recorder:
        evaluation = PeriodicEvaluation(inputs, policies, folder, recorder, checkpoints, stop)
        yield Loop(rollouts, policies, recorder, checkpoints, evaluation, stop, not inputs.is_rehearsal)


def _introduce(inputs: Inputs, folder: RunFolder, on_gpu: bool) -> None:
    config = inputs.config
    if inputs.corpus:
        for index in inputs.corpus.indexes:
            empty = f", and {index.summary.empty:,} empty" if index.summary.empty else ""
            say(f"{index.source.name}: {index.summary.documents:,} documents{empty}.")
            if left_out := index.source.listing.left_out:
                warn(f"{len(left_out)} file(s) of it are left out; `alive corpus --stats` says why.")
            if advice := index.source.listing.advice:
                warn(advice)
        if warmup_steps(config):
            say(f"The teacher reviews the first {warmup_steps(config)} step(s).")
        elif config.teacher.model:
            say("No warm-up in this recipe.")
        else:
            say("No teacher, so no warm-up.")
    prompts = inputs.policy.prompts
    if prompts and config.prompts.style == "auto" and not prompts.chat:
        say("The model is a base model, so its prompts are plain text.")
    if inputs.corpus and inputs.corpus.held_out:
        if all(eval_set.name != TRAINED_ON for eval_set in inputs.eval_sets):
            say(f"{len(inputs.corpus.held_out):,} document(s) are held out, to measure the run.")
    elif config.eval.heldout_documents and not config.run.replay:
        warn("There is no corpus, or too small a one, to hold documents out of. The run has no held-out score.")
    if config.model.dtype == "bfloat16" and not (on_gpu or cpu_has_bfloat16()):
        warn("This CPU has no instructions for bfloat16, which will be very slow. Set model.dtype=float32.")
    policy = inputs.policy.model
    say(f"Starting {policy.ranks} rank(s) and {policy.servers} server(s); see {folder.logs}")
