"""Starts a run at the stage that its settings name, and has the two stages of a warm-up that do not train."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from megatron_alive.base.errors import UserError
from megatron_alive.base.terminal import forgiving_output, say
from megatron_alive.config.rules import key_problems
from megatron_alive.config.schema import Config
from megatron_alive.config.variants import Staged, resolve
from megatron_alive.driver import train as training
from megatron_alive.driver.policies import Policies
from megatron_alive.driver.selfplay_source import SelfPlaySource
from megatron_alive.driver.sources import Progress
from megatron_alive.driver.staged_warmup import StagedWarmup, TeacherQuestion
from megatron_alive.objective.samples import Ids
from megatron_alive.process.placement import Placement
from megatron_alive.records.batch import Batch
from megatron_alive.records.folder import RunFolder, locked_run
from megatron_alive.records.saved_config import as_it_began, write_config
from megatron_alive.rollout.endpoint import Endpoint
from megatron_alive.selfplay.reviewers import ReviewMonitor
from megatron_alive.selfplay.sampler import Place


@forgiving_output()
def train(config: Config, placement: Placement | None = None, known_problems: Sequence[str] = ()) -> Path:
    """Runs, or resumes, a training, or the generating of its staged warm-up. Returns the run's folder."""
    with training.open_run(config, placement, known_problems) as run:
        if run.inputs.resolved.batches == Staged("generate"):
            generate(run)
        else:
            training.train(run)
    return run.inputs.folder.path


class _QuestionSource(SelfPlaySource):
    """Self-play in which the teacher's questions are collected instead of asked."""

    async def gather(self, progress: Progress) -> Batch:
        self.questions: list[TeacherQuestion] = []  # Those of an attempt that lost its servers are dropped.
        self.teacher_stand_in = self._collect
        return await super().gather(progress)

    async def _collect(self, _prompt: Ids, fields: dict[str, str], place: Place) -> None:
        self.questions.append(TeacherQuestion(place, fields))


def generate(run: training.Run) -> None:
    """Constructs and solves every step of the warm-up with the starting weights."""
    if run.has_finished():
        return
    inputs, folder = run.inputs, run.inputs.folder
    staged, source = StagedWarmup(inputs.resolved, folder), _QuestionSource(inputs, run.stop)

    def play_the_rest(policies: Policies) -> None:
        write_config(folder, inputs.config, inputs.fingerprints)
        if staged.ungenerated():
            asyncio.run(policies.publish(0))
        for step in staged.ungenerated():
            run.stop.check()
            source.play_alone(policies, Progress(step - 1, (step - 1) * inputs.config.selfplay.records_per_step))
            staged.write(step, source.questions)
            say(f"step {step}/{len(staged.steps)} | {len(source.questions)} solutions for the teacher")

    run.with_processes(source, play_the_rest)
    say(f"The solutions are in {folder.warmup}. Next, where the teacher can be reached: alive warmup review")


def review(config: Config) -> None:
    """Has the teacher review what has been generated. It needs neither the model nor the corpus."""
    folder = RunFolder(config.run.dir)
    if not config.teacher.url:
        raise UserError("teacher.url is not set.")
    if problems := list(key_problems(config.teacher)):
        raise UserError(*problems)
    if not folder.has_staged_warmup():
        raise UserError(f"{folder.path} has no {folder.warmup.name}/ to review. Run `alive warmup generate` first.")
    monitor = ReviewMonitor()

    async def ask_all(questions: list[TeacherQuestion]) -> None:
        async with Endpoint("teacher", config.teacher, staged.replies, config.prompts.system) as teacher:
            replies = await asyncio.gather(*(teacher.ask(staged.message(question), "") for question in questions))
            monitor.check(list(map(staged.is_readable, questions, replies)), teacher)

    with locked_run(folder):
        config = as_it_began(config, folder)
        staged = StagedWarmup(resolve(config), folder)
        missing = staged.ungenerated()
        generated = [step for step in staged.steps if step not in missing]
        known = (staged.reply(question) for step in generated for question in staged.questions(step))
        if staged.replies.tokens and not any(known) and not config.run.accept_changes:
            raise UserError(
                f"Reviews of {staged.replies.tokens:,} tokens were bought with another teacher.model, template or "
                "request settings. To buy all of them again with these, set run.accept_changes=true."
            )
        for step in tqdm(generated, unit="step", disable=None):
            asyncio.run(ask_all(list(staged.questions(step))))
    following = f"{len(missing)} step(s) are not generated yet." if missing else "Next: alive warmup train"
    say(f"The reviews are in {folder.replies}, and took {staged.replies.tokens:,} tokens in all. {following}")
