"""The built-in benchmarks: where each is, how a row becomes a question, and how an answer is judged."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from megatron_alive.base.errors import UserError
from megatron_alive.base.seeds import permuted_index
from megatron_alive.config.schema import SourceConfig
from megatron_alive.corpus.columns import literal, plain_name
from megatron_alive.corpus.files import HUB, hub_name
from megatron_alive.corpus.options import Options
from megatron_alive.corpus.questions import worked_answer
from megatron_alive.corpus.source import Source
from megatron_alive.evaluation import answers, letters, questbench
from megatron_alive.evaluation.eval_set import Question
from megatron_alive.evaluation.judges import FORMULA, JUDGES, LETTER, Judge

Row = dict[str, Any]
ParsedRow = tuple[str, list[str]]  # a question, and the answers that are right


@dataclass(frozen=True)
class Benchmark:
    hub: str  # the dataset's name on the hub
    split: str
    columns: tuple[str, ...]
    parse_row: Callable[[Row], ParsedRow]
    judge: Judge
    subset: str = ""
    figure: str = ""  # what to call the accuracy, if the benchmark's own headline is another figure


def _text(value: Any) -> str:
    if value is None or not str(value).strip():
        raise ValueError("a question or an answer is empty")
    return str(value).strip()


def _open_ended(question_column: str, answer_column: str) -> Callable[[Row], ParsedRow]:
    return lambda row: (_text(row[question_column]), [_text(row[answer_column])])


def _gsm8k(row: Row) -> ParsedRow:
    return _text(row["question"]), [_text(worked_answer(_text(row["answer"]).rpartition("####")[2])).replace(",", "")]


def _aime(row: Row) -> ParsedRow:
    return _text(row["problem"]), [str(int(_text(row["answer"])))]  # without leading zeros


def _multiple_choice(question: Any, options: Sequence[Any], letter: Any) -> ParsedRow:
    """Returns the question with its lettered options below it, and the right letter."""
    if isinstance(options, (str, bytes, dict, set)) or len(options) > len(ascii_uppercase):
        raise ValueError(f"its options are {options!r:.40}, not a list of at most {len(ascii_uppercase)}")
    lettered = Options(tuple(map(str, options)))
    if _text(letter) not in lettered.letters:
        raise ValueError(f"the answer {letter!r} is not the letter of one of its {len(options)} options")
    return lettered.below(_text(question)), [_text(letter)]


def _with_options(answer_column: str) -> Callable[[Row], ParsedRow]:
    return lambda row: _multiple_choice(row["question"], literal(row["options"]), row[answer_column])


_GPQA_OPTIONS = ("correct_answer", "incorrect_answer_1", "incorrect_answer_2", "incorrect_answer_3")


def _gpqa(row: Row) -> ParsedRow:
    """Shuffles the options, seeded by the question's text, since a row always has the right one first."""
    order = [permuted_index(place, 4, _text(row["question"])) for place in range(4)]
    options = [_text(row[_GPQA_OPTIONS[index]]) for index in order]
    return _multiple_choice(row["question"], options, letter=ascii_uppercase[order.index(0)])


def _same_words_or_letter(answer: str, reference: str) -> bool:
    """Judges an answer of BBEH, where a reference such as (C) names an option."""
    option = re.fullmatch(r"\(([A-Z])\)", reference)
    return answers.same_words(answer, reference) or (option is not None and letters.same_letter(answer, option[1]))


BENCHMARKS = {
    "gsm8k": Benchmark(
        hub="openai/gsm8k",
        subset="main",
        split="test",
        columns=("question", "answer"),
        parse_row=_gsm8k,
        judge=JUDGES["number"],
    ),
    "math500": Benchmark(
        hub="HuggingFaceH4/MATH-500",
        split="test",
        columns=("problem", "answer"),
        parse_row=_open_ended("problem", "answer"),
        judge=FORMULA,
    ),
    "aime24": Benchmark(
        hub="HuggingFaceH4/aime_2024",
        split="train",
        columns=("problem", "answer"),
        parse_row=_aime,
        judge=JUDGES["number"],
    ),
    "aime25": Benchmark(
        hub="math-ai/aime25",
        split="test",
        columns=("problem", "answer"),
        parse_row=_aime,
        judge=JUDGES["number"],
    ),
    "mmlu-pro": Benchmark(
        hub="TIGER-Lab/MMLU-Pro",
        split="test",
        columns=("question", "options", "answer"),
        parse_row=_with_options("answer"),
        judge=LETTER,
    ),
    "supergpqa": Benchmark(
        hub="m-a-p/SuperGPQA",
        split="train",
        columns=("question", "options", "answer_letter"),
        parse_row=_with_options("answer_letter"),
        judge=LETTER,
    ),
    "gpqa-diamond": Benchmark(
        hub="Idavidrein/gpqa",
        subset="gpqa_diamond",
        split="train",
        columns=("question", *_GPQA_OPTIONS),
        parse_row=_gpqa,
        judge=LETTER,
    ),
    "bbeh": Benchmark(
        hub="BBEH/bbeh",
        split="train",
        columns=("input", "target"),
        parse_row=_open_ended("input", "target"),
        judge=Judge(
            answers.final_answer, _same_words_or_letter, "your final answer, or only its letter if there are options,"
        ),
        figure="micro average",  # Its headline is a harmonic mean over its tasks.
    ),
    "logic-q": Benchmark(
        hub="belindazli/QuestBench",
        subset="Logic-Q",
        split="test",
        columns=("rules", "known_facts", "known_untrue_facts", "cannot_ask_facts", "goal", "gt_qs"),
        parse_row=questbench.logic,
        judge=Judge(answers.final_answer, answers.same_attribute, "only the attribute"),
    ),
    "planning-q": Benchmark(
        hub="belindazli/QuestBench",
        subset="Planning-Q",
        split="test",
        columns=("conditions", "goals", "all_qs", "gt_qs", "num_vars"),
        parse_row=questbench.planning,
        judge=Judge(answers.final_answer, answers.same_index, "only the number of your question"),
    ),
}


def read_questions(name: str, path: str) -> list[Question]:
    """Reads a built-in benchmark from `path`, or else from the hub."""
    benchmark = BENCHMARKS[name]
    subset = benchmark.subset if not path or hub_name(path) == benchmark.hub else ""
    source = Source(SourceConfig(path=path or HUB + benchmark.hub, subset=subset, split=benchmark.split), "benchmark")
    questions: list[Question] = []
    for where, record in source.records(lambda columns: set(map(plain_name, columns)).issuperset(benchmark.columns)):
        row = {plain_name(column): value for column, value in record.items()} if isinstance(record, dict) else {}
        if lacking := [column for column in benchmark.columns if column not in row]:
            raise UserError(
                f"{where} has no {lacking[0]!r}. A row of {name} has: {', '.join(benchmark.columns)}. "
                "A file with other columns can be scored under a name of your own."
            )
        try:
            text, references = benchmark.parse_row(row)
        except (ValueError, TypeError, AttributeError) as error:
            raise UserError(f"{where} is no row of {name}: {error}.") from None
        questions.append(Question(id=len(questions), text=text, references=tuple(references), group=len(questions)))
    if not questions:
        raise UserError(f"{path} holds no question of {name}.")
    return questions
