"""An eval set: questions with their prompts, and how their outputs are read and judged."""

import asyncio
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from megatron_alive.base.errors import UserError
from megatron_alive.base.seeds import permuted_index
from megatron_alive.config.benchmarks import samples_for
from megatron_alive.config.schema import EvalConfig, SourceConfig
from megatron_alive.corpus.columns import plain_name
from megatron_alive.corpus.files import HUB, hub_name
from megatron_alive.corpus.source import Source
from megatron_alive.evaluation.benchmarks import BENCHMARKS, ParsedRow
from megatron_alive.evaluation.judges import Judge, usual_judge
from megatron_alive.evaluation.prompting import QuestionPrompts, Turn, usual_template
from megatron_alive.objective.samples import Ids
from megatron_alive.selfplay.prompts import Prompts
from megatron_alive.text.thinking import strip_thinking

# How base models begin a question of their own, whose answer would then be the last.
NEXT_QUESTION = ("\nQuestion:", "\nQ:", "[Question]", "\nProblem:", "Human:", "\nUser:")


@dataclass(frozen=True)
class Question:
    id: int  # its place in its source, from 0
    text: str
    references: tuple[str, ...]
    group: int  # questions of one group are not independent
    keeps_case: bool = False
    is_maths: bool = False
    earlier_turns: tuple[Turn, ...] = ()  # of a conversation, whose last turn is `text`


@dataclass(frozen=True)
class EvalSet:
    name: str
    questions: list[Question]
    prompts: list[Ids]
    max_tokens: int
    stop: tuple[str, ...]
    read: Callable[[str, bool], str | None]  # finds the answer, given an output and whether it was cut off
    judge: Callable[[str, Question], Any]  # returns a verdict, or an awaitable one
    protocol: dict[str, Any] = field(default_factory=dict)  # where it departs from the usual one
    samples: int = 1  # answers to each question
    temperature: float = 0.0
    top_p: float = 1.0

    def sampled_as(self, settings: EvalConfig) -> "EvalSet":
        """Returns the set with the samples, the temperature and the top-p that the settings give it."""
        samples = samples_for(settings, self.name)
        temperature = settings.temperature_for(samples)
        own = {} if samples == (settings.samples or 1) else {"samples": samples, "temperature": temperature}
        protocol = self.protocol | own
        return replace(self, samples=samples, temperature=temperature, top_p=settings.top_p, protocol=protocol)

    @property
    def context(self) -> int:
        """Returns the most tokens that a prompt and its answer can take together."""
        return max(map(len, self.prompts)) + self.max_tokens

    def describe(self) -> str:
        """Returns a line that states the set's own protocol."""
        stated = [f"{key}: {value}".replace("\n", "\\n") for key, value in self.protocol.items()]
        return " | ".join([self.name, *stated])


def read_questions(name: str, path: str, limit: int = 0) -> list[Question]:
    """Reads a built-in benchmark from `path`, or else from the hub."""
    questions = [
        Question(id=number, text=text, references=tuple(references), group=number)
        for number, (text, references) in enumerate(_parsed_rows(name, path))
    ]
    if not questions:
        raise UserError(f"{path} holds no question of {name}.")
    return limited(questions, limit, name)


def limited(questions: list[Question], limit: int, name: str) -> list[Question]:
    """Draws `limit` questions from all over a benchmark, and always the same ones. 0 means all of them."""
    count = min(limit or len(questions), len(questions))
    drawn = sorted(permuted_index(draw, len(questions), name) for draw in range(count))
    return [questions[index] for index in drawn]


def _parsed_rows(name: str, path: str) -> Iterator[ParsedRow]:
    benchmark = BENCHMARKS[name]
    subset = benchmark.subset if not path or hub_name(path) == benchmark.hub else ""
    source = Source(SourceConfig(path=path or HUB + benchmark.hub, subset=subset, split=benchmark.split), "benchmark")
    for where, record in source.records(lambda columns: set(map(plain_name, columns)).issuperset(benchmark.columns)):
        row = {plain_name(column): value for column, value in record.items()} if isinstance(record, dict) else {}
        if lacking := [column for column in benchmark.columns if column not in row]:
            raise UserError(
                f"{where} has no {lacking[0]!r}. A row of {name} has: {', '.join(benchmark.columns)}. "
                "A file with other columns can be scored under a name of your own."
            )
        try:
            yield benchmark.parse_row(row)
        except (ValueError, TypeError, AttributeError) as error:
            raise UserError(f"{where} is no row of {name}: {error}.") from None


def benchmark_eval_set(
    name: str,
    questions: list[Question],
    prompts: Prompts,
    max_tokens: int,
    judge: Judge | None = None,
    asking: QuestionPrompts | None = None,
) -> EvalSet:
    """Builds the prompts for a benchmark's questions. A built-in benchmark has a judge and a prompt by default.

    A base model is stopped if it asks itself another question.
    """
    judge = judge or usual_judge(name)
    asking = asking or QuestionPrompts(prompts, usual_template(judge.wanted), is_whole=False)

    def read(output: str, cut_off: bool) -> str | None:
        return judge.read(strip_thinking(output, asking.starts_in_thought), cut_off)

    async def is_right(answer: str, question: Question) -> bool:
        for reference in question.references:
            if inspect.iscoroutinefunction(judge.matches):
                verdict = await judge.matches(answer, reference)
            else:  # A formula can take seconds, in which the event loop must go on reading the servers' replies.
                verdict = await asyncio.to_thread(judge.matches, answer, reference)
            if verdict:
                return True
        return False

    return EvalSet(
        name=name,
        questions=questions,
        prompts=[asking.build(question.text, question.earlier_turns) for question in questions],
        max_tokens=max_tokens,
        stop=() if prompts.chat else NEXT_QUESTION,
        read=read,
        judge=is_right,
    )
