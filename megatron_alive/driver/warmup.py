"""The three stages of a staged warm-up: generating the teacher's questions, having it review, and training."""

import asyncio
from typing import Self

from megatron_alive.base.errors import UserError
from megatron_alive.base.stop import Stop
from megatron_alive.base.terminal import say
from megatron_alive.config.rules import key_problems
from megatron_alive.config.schema import Config
from megatron_alive.driver.inputs import Inputs
from megatron_alive.driver.policies import Policies
from megatron_alive.driver.selfplay_source import SelfPlaySource
from megatron_alive.driver.sources import BatchSource, Progress
from megatron_alive.driver.staged_warmup import StagedWarmup, TeacherQuestion
from megatron_alive.objective.samples import Ids
from megatron_alive.records.batch import Batch
from megatron_alive.records.folder import RunFolder
from megatron_alive.records.lock import locked_run
from megatron_alive.records.saved_config import as_it_began, write_config
from megatron_alive.selfplay.prompts import Prompts
from megatron_alive.selfplay.sampler import Place


class _QuestionSource(SelfPlaySource):
    """Self-play in which the teacher's questions are collected instead of asked."""

    async def gather(self, progress: Progress) -> Batch:
        self.questions: list[TeacherQuestion] = []  # Those of an attempt that lost its servers are dropped.
        self.teacher_stand_in = self._collect
        return await super().gather(progress)

    async def _collect(self, _prompt: Ids, fields: dict[str, str], place: Place) -> None:
        self.questions.append(TeacherQuestion(place, fields))


def generate(inputs: Inputs, policies: Policies, folder: RunFolder, stop: Stop) -> None:
    """Constructs and solves every step of the warm-up with the starting weights."""
    write_config(folder, inputs.config, inputs.fingerprints)
    staged = StagedWarmup(inputs.config, folder)
    source = _QuestionSource(inputs, policies, folder, stop)
    if staged.ungenerated():
        asyncio.run(policies.publish(0))
    for step in staged.ungenerated():
        stop.check()
        source.play_alone(Progress(step - 1, (step - 1) * staged.documents_per_step))
        staged.write(step, source.questions)
        say(f"step {step}/{len(staged.steps)} | {len(source.questions)} solutions for the teacher")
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
    with locked_run(folder):
        staged = StagedWarmup(as_it_began(config, folder), folder)
        tokens = staged.review()
    missing = len(staged.ungenerated())
    following = f"{missing} step(s) are not generated yet." if missing else "Next: alive warmup train"
    say(f"The reviews are in {folder.replies}, and took {tokens:,} tokens in all. {following}")


class WarmupThenSelfPlay(BatchSource):
    """The source for the third stage: the warm-up's steps come from its files, and the later ones from self-play."""

    def __init__(self, staged: StagedWarmup, prompts: Prompts, selfplay: SelfPlaySource) -> None:
        self._staged = staged
        self._prompts = prompts
        self._selfplay = selfplay

    async def __aenter__(self) -> Self:
        await self._selfplay.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._selfplay.__aexit__()

    def needs_servers(self, step: int) -> bool:
        return step not in self._staged.steps

    def documents_in(self, step: int) -> int | None:
        return self._selfplay.documents_in(step) if self.needs_servers(step) else self._staged.documents_per_step

    async def gather(self, progress: Progress) -> Batch:
        if self.needs_servers(progress.step + 1):
            return await self._selfplay.gather(progress)
        samples, metrics = self._staged.samples(progress.step + 1, self._prompts)
        return Batch(samples, self._staged.documents_per_step, metrics)
