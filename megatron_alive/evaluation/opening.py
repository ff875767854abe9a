"""Opens a benchmark as the settings describe it, whether it is built in or the user's own."""

import asyncio
import inspect
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from megatron_alive.base.seeds import permuted_index
from megatron_alive.config.benchmarks import (
    LIVECODEBENCH,
    chosen_benchmarks,
    custom_settings,
    is_own,
    kept_out_benchmarks,
)
from megatron_alive.config.schema import CustomBenchmark, EvalConfig
from megatron_alive.corpus.files import hub_name
from megatron_alive.evaluation import livecodebench
from megatron_alive.evaluation.benchmarks import BENCHMARKS, read_questions
from megatron_alive.evaluation.eval_set import EvalSet, Question
from megatron_alive.evaluation.judges import MIXED, Judge, judge_identity, load_judge, with_pattern
from megatron_alive.evaluation.own_file import read_own_file
from megatron_alive.evaluation.prompting import QuestionPrompts, usual_template
from megatron_alive.evaluation.self_correction import Asking, with_self_correction
from megatron_alive.objective.samples import Ids
from megatron_alive.selfplay.coding import read_program
from megatron_alive.selfplay.prompts import Prompts
from megatron_alive.text.templates import after_or_instead, as_message

# How base models begin a question of their own, whose answer would then be the last.
NEXT_QUESTION = ("\nQuestion:", "\nQ:", "[Question]", "\nProblem:", "Human:", "\nUser:")


@dataclass(frozen=True)
class OpenBenchmark:
    """Holds a benchmark's questions and how they are asked and judged, for any model."""

    name: str
    questions: list[Question]
    judge: Judge
    template: str
    is_users_prompt: bool
    protocol: dict[str, Any]  # what sets it apart from a built-in benchmark as that comes
    settings: EvalConfig
    all_questions: list[Question]  # whatever `eval.limit` is

    def eval_set(self, prompts: Prompts) -> EvalSet:
        """Builds the prompts for one model. A base model is stopped if it asks itself another question."""
        asking = QuestionPrompts(prompts, self.template, self.is_users_prompt, self.settings.feedback)
        protocol = dict(self.protocol)
        if "prompt" in protocol:
            protocol["prompt"] = f"{'chat' if prompts.chat else 'plain'}: {self.template!r}"
        eval_set = EvalSet(
            name=self.name,
            questions=self.questions,
            prompts=[
                asking.build(question.text + question.request, question.earlier_turns) for question in self.questions
            ],
            max_tokens=self.settings.max_tokens,
            stop=() if prompts.chat else NEXT_QUESTION,
            decode=asking.decode,
            read=self.judge.read,
            judge=self._is_right,
            protocol=protocol,
        ).asked_as(self.settings)
        # Programs are judged later, and only their first attempts.
        if not self.settings.self_correction or any(question.tests for question in self.questions):
            return eval_set

        def message(question: Question) -> str:
            return "\n\n".join([*(turn.content for turn in question.earlier_turns), question.text + question.request])

        def again(question: Question, hint: Mapping[str, str]) -> Ids:
            template = after_or_instead("{query}", prompts.config.retry_hint)
            fields = {"query": question.text + question.request, "mask": "", "lead_in": "", **hint}
            return asking.build(as_message(template, fields, guarded=False), question.earlier_turns)

        return with_self_correction(eval_set, prompts, Asking(message, again))

    async def _is_right(self, answer: str, question: Question) -> bool:
        for reference in question.references:
            if inspect.iscoroutinefunction(self.judge.matches):
                verdict = await self.judge.matches(answer, reference)
            else:  # A formula can take seconds, in which the event loop must go on reading the servers' replies.
                verdict = await asyncio.to_thread(self.judge.matches, answer, reference)
            if verdict:
                return True
        return False


class OpenLiveCodeBench(OpenBenchmark):
    def eval_set(self, prompts: Prompts) -> EvalSet:
        """A base model's prompt opens the block of code, and its output ends with that block."""
        if prompts.chat or self.is_users_prompt:
            return super().eval_set(prompts)
        plain = replace(self, template=livecodebench.PLAIN_TEMPLATE, is_users_prompt=True).eval_set(prompts)
        read = plain.read if "pattern" in self.protocol else livecodebench.read_continuation
        return replace(plain, stop=livecodebench.PLAIN_STOP, read=read)


def read_benchmark(name: str, settings: EvalConfig) -> list[Question]:
    """Returns all the questions of a benchmark that is scored now or later. It tries no judge."""
    path = kept_out_benchmarks(settings)[name]
    if name == LIVECODEBENCH:
        return livecodebench.read_problems(path, settings.livecodebench)
    if is_own(name):
        return read_own_file(name, path, custom_settings(settings, name)).questions
    return read_questions(name, path)


def open_benchmark(name: str, settings: EvalConfig) -> OpenBenchmark:
    """Reads one of the chosen benchmarks. A user's judge is tried on the first reference, so that it fails early."""
    path, custom = chosen_benchmarks(settings)[name], custom_settings(settings, name)
    if name == LIVECODEBENCH:
        return _open_livecodebench(path, custom, settings)
    protocol: dict[str, Any] = {}
    judge_name, has_turns, is_mixed = custom.judge, False, False
    if is_own(name):
        own = read_own_file(name, path, custom)
        questions, has_turns = own.questions, own.has_turns
        judge_name, is_mixed = ", ".join(own.judges), len(own.judges) > 1
        protocol |= {kind: column for kind, column in asdict(own.columns).items() if column}
    else:
        questions = read_questions(name, path)
    all_questions, questions = questions, _limited(questions, settings.limit, name)

    if judge_name == "auto":
        judge = BENCHMARKS[name].judge
    else:
        judge = MIXED if is_mixed else load_judge(judge_name)
        protocol["judge"] = judge_identity(judge_name)
    if ":" in judge_name:
        reference = questions[0].references[0]
        asyncio.run(judge.matches(reference, reference))
    if custom.pattern:
        judge = with_pattern(judge, custom.pattern)
        protocol["pattern"] = custom.pattern

    wanted = judge.wanted if is_own(name) else BENCHMARKS[name].judge.wanted
    template = custom.prompt or ("{question}" if has_turns else usual_template(wanted))
    if custom.prompt or is_own(name):
        protocol["prompt"] = template
    return OpenBenchmark(name, questions, judge, template, bool(custom.prompt), protocol, settings, all_questions)


def _open_livecodebench(path: str, custom: CustomBenchmark, settings: EvalConfig) -> OpenBenchmark:
    all_questions = read_benchmark(LIVECODEBENCH, settings)
    questions = _limited(all_questions, settings.limit, LIVECODEBENCH)
    protocol = {key: value for key, value in settings.livecodebench.model_dump().items() if value}
    if path and not hub_name(path):
        del protocol["release"]
    protocol["prompt"] = template = custom.prompt or livecodebench.TEMPLATE
    judge = Judge(read_program, matches=lambda _program, _reference: False)  # Only its tests can pass a program.
    if custom.pattern:
        judge = with_pattern(judge, custom.pattern)
        protocol["pattern"] = custom.pattern
    is_users = bool(custom.prompt)
    return OpenLiveCodeBench(LIVECODEBENCH, questions, judge, template, is_users, protocol, settings, all_questions)


def _limited(questions: list[Question], limit: int, name: str) -> list[Question]:
    """Draws `limit` questions from all over a benchmark, and always the same ones. 0 means all of them."""
    count = min(limit or len(questions), len(questions))
    drawn = sorted(permuted_index(draw, len(questions), name) for draw in range(count))
    return [questions[index] for index in drawn]
