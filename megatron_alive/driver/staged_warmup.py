"""The warm-up in three stages, which meet in the run's folder: questions for the teacher, its replies, samples."""

import asyncio
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import orjson
from tqdm import tqdm

from megatron_alive.base.atomic import write_atomically
from megatron_alive.base.errors import UserError
from megatron_alive.base.json_files import encode_lines
from megatron_alive.config.phases import warmup_steps
from megatron_alive.config.schema import Config
from megatron_alive.objective.samples import Sample
from megatron_alive.records.folder import RunFolder
from megatron_alive.rollout.endpoint import Endpoint, request_for
from megatron_alive.rollout.replies import Replies, Reply, reply_key
from megatron_alive.selfplay.parsing import read_review
from megatron_alive.selfplay.prompts import Prompts
from megatron_alive.selfplay.reviewing import reviewed_text
from megatron_alive.selfplay.sampler import DOCUMENT, Place, as_response
from megatron_alive.selfplay.teacher_checks import ReviewMonitor, check_distilled
from megatron_alive.text.templates import as_message
from megatron_alive.text.thinking import strip_thinking


@dataclass(frozen=True)
class TeacherQuestion:
    place: Place
    fields: dict[str, str]


class StagedWarmup:
    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config = config
        self._folder = folder
        self._replies = Replies(folder.replies_file("teacher"))
        self._review_monitor = ReviewMonitor()
        self.steps = range(1, warmup_steps(config) + 1)
        self.documents_per_step = config.selfplay.records_per_step

    def ungenerated(self) -> list[int]:
        return [step for step in self.steps if not self._folder.warmup_file(step).exists()]

    def write(self, step: int, questions: Iterable[TeacherQuestion]) -> None:
        lines = [
            {"place": question.place, "fields": question.fields}
            for question in sorted(questions, key=lambda question: question.place)
        ]
        self._folder.warmup.mkdir(exist_ok=True)
        write_atomically(self._folder.warmup_file(step), encode_lines(lines))

    def review(self) -> int:
        """Has the teacher answer every question that is written so far, and returns the tokens used in all."""

        async def ask_all(questions: list[TeacherQuestion]) -> None:
            async with Endpoint("teacher", self._config.teacher, self._replies, self._config.prompts.system) as teacher:
                replies = await asyncio.gather(*(teacher.ask(self._message(question), "") for question in questions))
                self._review_monitor.check(list(map(self._is_readable, questions, replies)), teacher)

        generated = [step for step in self.steps if self._folder.warmup_file(step).exists()]
        known = (self._reply(question) for step in generated for question in self._questions(step))
        if self._replies.tokens and not any(known) and not self._config.run.accept_changes:
            raise UserError(
                f"Reviews of {self._replies.tokens:,} tokens were bought with another teacher.model, template or "
                "request settings. To buy all of them again with these, set run.accept_changes=true."
            )
        for step in tqdm(generated, unit="step", disable=None):
            asyncio.run(ask_all(list(self._questions(step))))
        return self._replies.tokens

    def check_reviewed(self, after_step: int) -> None:
        """Raises unless every step of the warm-up after this one has been generated and reviewed."""
        for step in self.steps[after_step:]:
            if not self._folder.warmup_file(step).exists():
                raise UserError(
                    f"{self._folder.warmup_file(step)} is missing. Run `alive warmup generate` with these settings."
                )
            if not all(map(self._reply, self._questions(step))):
                raise UserError(f"Step {step} lacks reviews. Run `alive warmup review` with these settings.")

    def samples(self, step: int, prompts: Prompts) -> tuple[list[Sample], dict[str, float | None]]:
        """Returns a step's distillation samples, and its metrics."""
        samples, readable = [], []
        for question in self._questions(step):
            reply = self._reply(question)
            assert reply
            readable.append(self._is_readable(question, reply))
            prompt = np.array(prompts.build("reviewer", **question.fields), np.int32)
            output = as_response(prompts, "reviewer", prompt, "teacher", reply.text, reply.cut_off)
            if readable[-1] and len(output.ids):
                samples.append(Sample(question.place[DOCUMENT], "distill", output.prompt_ids, output.ids))
        self._review_monitor.check(readable)
        check_distilled(len(samples), sum(readable))
        unreadable = 1 - sum(readable) / len(readable) if readable else None
        return samples, {"rate/unreadable": unreadable, "teacher/total_tokens": self._replies.tokens}

    def _questions(self, step: int) -> Iterator[TeacherQuestion]:
        for number, line in enumerate(self._folder.warmup_file(step).read_bytes().splitlines(), start=1):
            try:
                record = orjson.loads(line)
                yield TeacherQuestion(tuple(record["place"]), record["fields"])
            except (ValueError, KeyError, TypeError):
                raise UserError(
                    f"{self._folder.warmup_file(step)}, line {number} is damaged. Copy or generate the file again."
                ) from None

    def _message(self, question: TeacherQuestion) -> str:
        return as_message(self._config.teacher_template, question.fields)

    def _reply(self, question: TeacherQuestion) -> Reply | None:
        request = request_for(self._config.teacher, self._message(question), self._config.prompts.system)
        return self._replies.get(reply_key(request, ""))

    def _is_readable(self, question: TeacherQuestion, reply: Reply) -> bool:
        pattern = self._config.prompts.reviewer.pattern
        text = strip_thinking(reply.text).strip()
        return read_review(pattern, text, reviewed_text(question.fields), reply.cut_off).score is not None
