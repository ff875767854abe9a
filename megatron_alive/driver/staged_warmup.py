"""The files in which a staged warm-up's three commands meet, and the batches that its last stage makes of them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import orjson

from megatron_alive.base.atomic import write_atomically
from megatron_alive.base.errors import UserError
from megatron_alive.base.json_files import encode_lines
from megatron_alive.base.stop import Stop
from megatron_alive.config.variants import Resolved
from megatron_alive.driver.inputs import Inputs
from megatron_alive.driver.selfplay_source import SelfPlaySource
from megatron_alive.driver.sources import Progress
from megatron_alive.objective.samples import Sample
from megatron_alive.records.batch import Batch
from megatron_alive.records.folder import RunFolder
from megatron_alive.rollout.endpoint import request_for
from megatron_alive.rollout.replies import Replies, Reply, reply_key
from megatron_alive.selfplay.parsing import read_review
from megatron_alive.selfplay.reviewers import check_distilled
from megatron_alive.selfplay.reviewing import reviewed_text
from megatron_alive.selfplay.sampler import DOCUMENT, Place, as_response
from megatron_alive.text.templates import as_message
from megatron_alive.text.thinking import strip_thinking


@dataclass(frozen=True)
class TeacherQuestion:
    place: Place
    fields: dict[str, str]


class StagedWarmup:
    """The questions for the teacher that are in a run's folder, and the replies to them."""

    def __init__(self, resolved: Resolved, folder: RunFolder) -> None:
        self._teacher = resolved.teacher
        self._prompts = resolved.prompts
        self._folder = folder
        self.replies = Replies(folder.replies_file("teacher"))
        self.steps = range(1, resolved.phases.warmup_steps + 1)

    def ungenerated(self) -> list[int]:
        return [step for step in self.steps if not self._folder.warmup_file(step).exists()]

    def write(self, step: int, questions: Iterable[TeacherQuestion]) -> None:
        lines = [
            {"place": question.place, "fields": question.fields}
            for question in sorted(questions, key=lambda question: question.place)
        ]
        self._folder.warmup.mkdir(exist_ok=True)
        write_atomically(self._folder.warmup_file(step), encode_lines(lines))

    def questions(self, step: int) -> Iterator[TeacherQuestion]:
        for number, line in enumerate(self._folder.warmup_file(step).read_bytes().splitlines(), start=1):
            try:
                record = orjson.loads(line)
                yield TeacherQuestion(tuple(record["place"]), record["fields"])
            except (ValueError, KeyError, TypeError):
                raise UserError(
                    f"{self._folder.warmup_file(step)}, line {number} is damaged. Copy or generate the file again."
                ) from None

    def message(self, question: TeacherQuestion) -> str:
        return as_message(self._teacher.template or self._prompts.reviewer.template, question.fields)

    def reply(self, question: TeacherQuestion) -> Reply | None:
        request = request_for(self._teacher, self.message(question), self._prompts.system)
        return self.replies.get(reply_key(request, ""))

    def is_readable(self, question: TeacherQuestion, reply: Reply) -> bool:
        pattern = self._prompts.reviewer.pattern
        text = strip_thinking(reply.text).strip()
        return read_review(pattern, text, reviewed_text(question.fields), reply.cut_off).score is not None


class StagedSource(SelfPlaySource):
    """The warm-up's steps come from its files, and the later ones from self-play."""

    def __init__(self, inputs: Inputs, stop: Stop) -> None:
        super().__init__(inputs, stop)
        self._staged = StagedWarmup(inputs.resolved, inputs.folder)

    def check(self, after_step: int) -> None:
        staged = self._staged
        for step in staged.steps[after_step:]:
            if not (file := self._inputs.folder.warmup_file(step)).exists():
                raise UserError(f"{file} is missing. Run `alive warmup generate` with these settings.")
            if not all(map(staged.reply, staged.questions(step))):
                raise UserError(f"Step {step} lacks reviews. Run `alive warmup review` with these settings.")
        super().check(after_step)

    def needs_servers(self, step: int) -> bool:
        return step not in self._staged.steps

    async def gather(self, progress: Progress) -> Batch:
        staged, prompts, step = self._staged, self._inputs.policy.prompts, progress.step + 1
        if self.needs_servers(step):
            return await super().gather(progress)
        assert prompts
        samples, readable = [], []
        for question in staged.questions(step):
            reply = staged.reply(question)
            assert reply
            readable.append(staged.is_readable(question, reply))
            prompt = prompts.build("reviewer", **question.fields)
            output = as_response(prompts, "reviewer", prompt, "teacher", reply.text, reply.cut_off)
            if readable[-1] and len(output.ids):
                samples.append(Sample(question.place[DOCUMENT], "distill", output.prompt_ids, output.ids))
        self._review_monitor.check(readable)
        check_distilled(len(samples), sum(readable))
        unreadable = 1 - sum(readable) / len(readable) if readable else None
        metrics = {"rate/unreadable": unreadable, "teacher/total_tokens": staged.replies.tokens}
        return Batch(samples, self._config.selfplay.records_per_step, metrics)
