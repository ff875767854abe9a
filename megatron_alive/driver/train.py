"""`alive train`: checks a run, starts its processes, resumes it, runs the loop, and exports."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

from megatron_alive.base.errors import GaveUp, Interrupted, MustRestart, PluginError, RankError, RunError, collecting
from megatron_alive.base.stop import Stop
from megatron_alive.base.terminal import say, warn
from megatron_alive.config.schema import Config
from megatron_alive.config.unused import warn_of_router_settings
from megatron_alive.config.variants import Replay, Staged, resolve
from megatron_alive.corpus.decontamination import left_out_in_words
from megatron_alive.driver.branching import start_branch
from megatron_alive.driver.checkpoints import Checkpoints, check_disk
from megatron_alive.driver.heldout_scores import HeldOutScores
from megatron_alive.driver.inputs import Inputs, sandbox_problems
from megatron_alive.driver.kept_models import keep_model
from megatron_alive.driver.loop import Loop
from megatron_alive.driver.periodic_eval import PeriodicEvaluation
from megatron_alive.driver.policies import Policies
from megatron_alive.driver.preflight import preflight, settled_by_folder
from megatron_alive.driver.processes import running_policies
from megatron_alive.driver.resuming import check_earlier_run, resume
from megatron_alive.driver.rollouts import Rollouts
from megatron_alive.driver.selfplay_source import SelfPlaySource
from megatron_alive.driver.sources import BatchSource, RecordedSource
from megatron_alive.driver.staged_warmup import StagedSource
from megatron_alive.evaluation.exposure import TRAINED_ON
from megatron_alive.plan.disk import DiskNeeds, disk_needs
from megatron_alive.process.machine import cpu_has_bfloat16, visible_gpus
from megatron_alive.process.placement import Placement, local_placement
from megatron_alive.records.failures import steps_without_usable_task
from megatron_alive.records.folder import RunFolder, locked_run
from megatron_alive.records.left_out import keeps_out_more, read_left_out, write_left_out
from megatron_alive.records.parent import parent_to_branch_from
from megatron_alive.records.recorder import Recorder, archive_attempt, record_failed_input, rewind
from megatron_alive.records.saved_config import write_config


@dataclass(frozen=True)
class Run:
    """A run that has passed its checks, and holds its folder and the process's signals."""

    inputs: Inputs
    placement: Placement
    disk: DiskNeeds
    stop: Stop

    def has_finished(self) -> bool:
        folder = self.inputs.folder
        if finished := folder.is_finished(self.inputs.budget):
            say(f"The run in {folder.path} has finished. Raise run.steps to go on, or choose another run.dir.")
        return finished

    def with_processes[Result](self, source: BatchSource, work: Callable[[Policies], Result]) -> Result:
        """Starts the ranks and servers for some work, and again for as long as ranks that ran out can do with less."""
        folder = self.inputs.folder
        source.check(after_step=folder.saved_step())
        models = [keep_model(model, folder) for model in self.inputs.models]
        check_disk(folder, self.disk)  # What was just kept may have taken gigabytes.
        _introduce(self.inputs, self.placement.sharing.on_gpu)
        while True:
            try:
                with running_policies(self.inputs.config, models, self.placement, folder, self.stop) as policies:
                    return work(policies)
            except MustRestart as error:
                origin = f"after step {folder.saved_step()}" if folder.saved_step() else "from the start"
                warn(f"{error}\nRestarting the run's processes, to go on {origin} in less memory.")
                self.stop.check()


@contextmanager
def open_run(config: Config, placement: Placement | None = None, known_problems: Sequence[str] = ()) -> Iterator[Run]:
    """The run is on a Slurm job's placement, or else on this machine. `known_problems` are reported with any others."""
    config, problems = settled_by_folder(config, []), list(known_problems)  # `preflight` reports its faults.
    with collecting(problems):
        placement = placement or local_placement(resolve(config).models, config.rollout, visible_gpus())
    inputs = preflight(config, [*problems, *sandbox_problems(config)])
    assert placement
    disk = disk_needs(inputs.config, inputs.policy.architecture)
    with locked_run(inputs.folder), Stop(placement.ends_at, disk.one_checkpoint) as stop:
        if parent := parent_to_branch_from(config.run):
            start_branch(inputs, parent)
        check_earlier_run(inputs)
        yield Run(inputs, placement, disk, stop)


def train(run: Run, is_rehearsal: bool = False) -> None:
    """A rehearsal's weights are thrown away, so it writes no `hf/`, and does not save when it is stopped."""
    if run.has_finished():
        return
    inputs, folder = run.inputs, run.inputs.folder
    source = choose_source(inputs, run.stop)

    def run_loop(policies: Policies) -> int:
        say(f"Training {inputs.config.model.path} with {policies.main.ranks.kernels}.")
        with open_loop(inputs, source, policies, run.stop, saves_at_any_end=not is_rehearsal) as loop:
            _run(loop, folder)
        if loop.recorder.last_example:
            say(f"\nOne of the last tasks:\n{loop.recorder.last_example}\n")
        if not is_rehearsal:
            asyncio.run(loop.export())
        return loop.rollouts.progress.step

    step = run.with_processes(source, run_loop)
    if not is_rehearsal:
        _conclude(folder, step)


def choose_source(inputs: Inputs, stop: Stop) -> BatchSource:
    match inputs.resolved.batches:
        case Replay(folder):
            return RecordedSource(RunFolder(folder), inputs.models, inputs.config.actor)
        case Staged():
            return StagedSource(inputs, stop)
    return SelfPlaySource(inputs, stop)


@contextmanager
def open_loop(
    inputs: Inputs, source: BatchSource, policies: Policies, stop: Stop, saves_at_any_end: bool = True
) -> Iterator[Loop]:
    """Resumes from the newest checkpoint, if there is one, and puts the loop together."""
    config, folder = inputs.config, inputs.folder
    decontamination = inputs.corpus.decontamination if inputs.corpus else None
    has_changed = config.run.accept_changes or keeps_out_more(folder, decontamination)
    resumed = resume(folder, policies, config.checkpoint, config.rollout.max_staleness, has_changed)
    step = resumed.progress.step
    if resumed.save_seconds:
        stop.save_seconds = resumed.save_seconds
    if step:
        say(f"Resuming after step {step}.")
    else:
        archive_attempt(folder)
    write_config(folder, config, inputs.fingerprints)
    write_left_out(folder, decontamination)
    rewind(folder, step)

    rollouts = Rollouts(source, policies, config.rollout.max_staleness, inputs.budget, resumed, stop)
    checkpoints = Checkpoints(config.checkpoint, folder, policies, stop, step)
    with closing(Recorder(folder, config)) as recorder:
        evaluation = PeriodicEvaluation(inputs, policies, recorder, checkpoints, stop)
        yield Loop(rollouts, policies, recorder, checkpoints, evaluation, stop, saves_at_any_end)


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
            HeldOutScores(folder).conclude(loop.rollouts.progress.step, is_exported=False)
        raise


def _way_back(folder: RunFolder) -> str:
    if not folder.saved_step():
        return "There is no sound checkpoint, so the same command with other settings starts again."
    return (
        f"The last sound checkpoint is of step {folder.saved_step()}. To go on from it, repeat the command with "
        "other settings and run.accept_changes=true."
    )


def _conclude(folder: RunFolder, step: int) -> None:
    episodes = f" {folder.episodes.name}/," if folder.episodes.exists() else ""
    say(
        f"Results are in {folder.path}: {folder.metrics.name},{episodes} and the model in {folder.export.name}/. "
        "`alive report` draws them."
    )
    if steps_without_usable_task(folder.read_metrics()) == step:
        warn("No step of this run had a usable task, so the model has had nothing to learn from.")
    if record := read_left_out(folder):
        say(f"{left_out_in_words(record)} See {folder.left_out.name}.")
    HeldOutScores(folder).conclude(step, is_exported=True)


def _introduce(inputs: Inputs, on_gpu: bool) -> None:
    config, policy = inputs.config, inputs.policy
    if inputs.corpus:
        for index in inputs.corpus.indexes:
            empty = f", and {index.summary.empty:,} empty" if index.summary.empty else ""
            say(f"{index.source.name}: {index.summary.documents:,} documents{empty}.")
            if left_out := index.source.listing.left_out:
                warn(f"{len(left_out)} file(s) of it are left out; `alive corpus --stats` says why.")
            if advice := index.source.listing.advice:
                warn(advice)
        if inputs.corpus.decontamination:
            say(left_out_in_words(inputs.corpus.decontamination.record()))
        elif inputs.resolved.benchmarks:
            say("Documents that hold a benchmark's question are NOT left out, since data.decontaminate is false.")
        if warmup_steps := inputs.resolved.phases.warmup_steps:
            say(f"The teacher reviews the first {warmup_steps} step(s).")
        else:
            say("No warm-up in this recipe." if config.teacher.model else "No teacher, so no warm-up.")
    if policy.prompts and config.prompts.style == "auto" and not policy.prompts.chat:
        say("The model is a base model, so its prompts are plain text.")
    if inputs.corpus and inputs.corpus.held_out:
        if all(eval_set.name != TRAINED_ON for eval_set in inputs.eval_sets):
            say(f"{len(inputs.corpus.held_out):,} document(s) are held out, to measure the run.")
    elif config.eval.heldout_documents and policy.prompts:
        warn("There is no corpus, or too small a one, to hold documents out of. The run has no held-out score.")
    if not (policy.architecture.experts or inputs.folder.has_begun()):
        warn_of_router_settings(config.actor, config.objective)
    if config.model.dtype == "bfloat16" and not (on_gpu or cpu_has_bfloat16()):
        warn("This CPU has no instructions for bfloat16, which will be very slow. Set model.dtype=float32.")
    say(f"Starting {policy.model.ranks} rank(s) and {policy.model.servers} server(s); see {inputs.folder.logs}")
