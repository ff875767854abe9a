"""Reads a user's own benchmark: its columns, its questions, its references, and the judges that suit them."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from megatron_alive.base.errors import UserError
from megatron_alive.base.terminal import warn
from megatron_alive.config.schema import CustomBenchmark, SourceConfig
from megatron_alive.corpus.chats import ASSISTANT, SYSTEM, USER, transcript
from megatron_alive.corpus.columns import Record, as_scalar, column_of, plain_name, value_at
from megatron_alive.corpus.options import Options, option_columns, read_options
from megatron_alive.corpus.questions import (
    ANSWERS,
    QUESTION_PARTS,
    QUESTIONS,
    Asked,
    is_filled,
    read_question,
    shows_values,
    spelled,
    stored_answers,
    template_columns,
    worked_answer,
)
from megatron_alive.corpus.source import Source
from megatron_alive.evaluation.eval_set import Question, Turn
from megatron_alive.evaluation.judges import as_judged, is_spoiled_number, judge_for

REFERENCES = (*ANSWERS, "solution")
_SHOWS_OPTIONS = re.compile(r"(?:\bB\b|\bb[).:])")
_NUMBERS_A_ROW = ("id", "idx", "index", "")


@dataclass(frozen=True)
class Columns:
    question: str  # a column, or a template over several
    answer: str
    options: str  # a column, several with commas between them, or empty


@dataclass(frozen=True)
class _StoredRow:
    where: str
    stored: Record  # with its columns as the file spells them
    record: Record  # with their plain names too

    def has(self, path: str) -> bool:
        path = spelled(path, self.record)
        try:
            value_at(self.record, path)
        except ValueError:
            return False
        return column_of(path, self.record) is not None

    def listed_columns(self) -> str:
        """Returns a sentence that lists the columns, with those that are nested one level deep."""
        paths = []
        for column, value in self.stored.items():
            paths += [f"{column}.{inner}" for inner in value] if isinstance(value, dict) else [str(column)]
        return f"Its columns are: {', '.join(path[:60] for path in paths[:30]) or 'none'}."


@dataclass(frozen=True)
class OwnFile:
    questions: list[Question]
    columns: Columns
    judges: tuple[str, ...]  # never auto; several if that finds references of several kinds
    has_turns: bool  # A conversation brings its own instructions.


@dataclass(frozen=True)
class _Row:
    where: str
    asked: Asked
    answers: list[Any]  # as they are stored
    options: Options | None


def read_own_file(name: str, path: str, custom: CustomBenchmark) -> OwnFile:
    """Reads every row. All of them together settle the columns, and each reference settles its own `auto` judge."""
    stored = list(_stored_rows(name, path, custom))
    if not stored:
        raise UserError(f"{path} holds no question of {name}.")
    columns = _choose_columns(name, custom, stored)
    rows = []
    for row in stored:
        with _blaming(row.where):
            rows.append(_read_row(row, columns, custom))
    if columns.options and (custom.options or _asks_options(rows, columns, custom.judge)):
        rows = _with_lettered_options(rows, columns.options)
    else:
        columns = replace(columns, options="")

    questions, judged = [], []
    for number, read in enumerate(rows):
        with _blaming(read.where):
            references = _references(read.answers, columns.answer, is_for_function=":" in custom.judge)
            chosen = "letter" if columns.options and custom.judge == "auto" else custom.judge
            judges = [judge_for(reference) if chosen == "auto" else chosen for reference in references]
            checked = tuple(map(as_judged, references, judges))
        judged += [(judge, read.where, reference) for judge, reference in zip(judges, references, strict=True)]
        *earlier, last = (Turn(turn.label.lower(), turn.text) for turn in read.asked.turns)
        questions.append(Question(number, last.content, checked, number, earlier_turns=tuple(earlier)))

    counts = Counter(judge for judge, _, _ in judged)
    if counts["letter"] > len(judged) / 2 and not (columns.options or custom.question):
        _check_options_are_shown(stored[0], rows, columns)
    if custom.judge == "auto":
        _name_odd_answers(judged)
    if not custom.question:
        columns = replace(columns, question=_as_template(rows, columns.question))
    return OwnFile(questions, columns, tuple(sorted(counts)), has_turns=rows[0].asked.is_chat)


def _stored_rows(name: str, path: str, custom: CustomBenchmark) -> Iterator[_StoredRow]:
    source = Source(SourceConfig(path=path, subset=custom.subset, split=custom.split), "benchmark")
    for where, stored in source.records(partial(_could_be_header, custom)):
        if not isinstance(stored, dict):
            raise UserError(f"{where} holds a {type(stored).__name__}, but a row of {name} is an object with columns.")
        yield _StoredRow(
            where, stored, {plain_name(column): value for column, value in reversed(stored.items())} | stored
        )


def _could_be_header(custom: CustomBenchmark, columns: Iterable[str]) -> bool:
    """Tells whether these top-level names include a question's and an answer's."""
    names = set(map(plain_name, columns))

    def has_any(paths: Iterable[str]) -> bool:
        return any(column_of(plain_name(path), names) for path in paths)

    questions = template_columns(custom.question) or [custom.question]
    has_question = has_any(questions if custom.question else QUESTIONS)
    return has_question and has_any([custom.answer] if custom.answer else REFERENCES)


def _choose_columns(name: str, custom: CustomBenchmark, rows: Sequence[_StoredRow]) -> Columns:
    """Returns the columns that the settings name, or else those that have usual names."""
    first = rows[0]
    question = custom.question or _usual(QUESTIONS, rows)
    answer = custom.answer or _usual(REFERENCES, rows)
    for kind, column in (("question", question), ("answer", answer)):
        if not column:
            raise UserError(
                f"{first.where} has no {kind} under a usual name. {first.listed_columns()} "
                f"Name the column with --{kind}, or in eval.custom={{{name}: {{{kind}: COLUMN}}}}."
            )
    names = {plain_name(column) for row in rows for column in row.stored} - {plain_name(answer)}
    options = option_columns(tuple(sorted(names)))
    is_in_question = any(column_of(path, options) for path in template_columns(question))
    if is_in_question or not any(is_filled(row.record, column) for row in rows for column in options):
        options = ()
    return Columns(question, answer, custom.options or ",".join(options))


def _usual(names: Sequence[str], rows: Sequence[_StoredRow]) -> str:
    """Returns the first of the names that any row fills, or else the first that is there at all."""
    filled = (name for name in names if any(is_filled(row.record, name) for row in rows))
    return next(filled, "") or next(filter(rows[0].has, names), "")


@contextmanager
def _blaming(where: str) -> Iterator[None]:
    """Reports a ValueError as the fault of a row."""
    try:
        yield
    except ValueError as error:
        raise UserError(f"{where}: {error}.") from None


def _read_row(row: _StoredRow, columns: Columns, custom: CustomBenchmark) -> _Row:
    record, in_template = row.record, template_columns(columns.question)
    options = [columns.options] if row.has(columns.options) else list(filter(None, columns.options.split(",")))
    for path in (*(in_template or [columns.question]), columns.answer, *(options if custom.options else [])):
        if not row.has(path):
            raise UserError(f"{row.where} has no {path!r}. {row.listed_columns()}")
    answer = spelled(columns.answer, record)
    beside = () if custom.question else [column for column in QUESTION_PARTS if column != plain_name(answer)]
    source = columns.question if in_template else spelled(columns.question, record)
    asked = _up_to_the_question(read_question(record, source, beside, as_prompt=True), columns.question)
    if ":" in custom.judge:  # A user's function gets a text as it is, even if that holds a list.
        answers = value if isinstance(value := value_at(record, answer), list) else [value]
    else:
        answers = stored_answers(record, answer)
    try:
        listed = read_options(record, [spelled(column, record) for column in options]) if options else None
    except ValueError:
        if custom.options or custom.judge in ("auto", "letter"):
            raise
        listed = None
    return _Row(row.where, asked, answers, listed)


def _up_to_the_question(asked: Asked, column: str) -> Asked:
    """Returns the turns up to the user's last. A reply after that would give the answer away."""
    turns = list(asked.turns)
    while turns and turns[-1].label != USER:
        turns.pop()
    if not turns:
        raise ValueError(f"{column!r} has no turn of the user")
    for turn in turns:
        if turn.label not in (SYSTEM, USER, ASSISTANT):
            raise ValueError(
                f"{column!r} has a turn of {turn.label!r:.40}, but a model is asked only the system's, the user's and "
                f"the assistant's. To ask the chat as one text, use --question '{{{column}}}'"
            )
    if not turns[-1].text:
        raise ValueError(f"the question in {column!r} is empty")
    return replace(asked, turns=turns)


def _asks_options(rows: list[_Row], columns: Columns, judge: str) -> bool:
    """Tells whether columns that were found by their names are options that the model must see."""
    names = tuple(columns.options.split(","))
    firsts = [(row, row.answers[0]) for row in rows if row.answers and isinstance(row.answers[0], str | int | float)]
    if judge not in ("auto", "letter"):
        return bool(firsts) and all(row.options and "letter" in row.options.readings(first) for row, first in firsts)
    return not all(row.options and shows_values(row.asked, names, row.options, first) for row, first in firsts)


def _with_lettered_options(rows: list[_Row], column: str) -> list[_Row]:
    """Lists the options below each question, and makes its answers letters.

    All rows must name their option in the same way, since in one row alone a 2 may be an index or an option's text.
    """
    ways: list[str] | None = None
    read = []
    for row in rows:
        with _blaming(row.where):
            if row.options is None:
                raise ValueError(f"{column!r} holds no options")
            if len(row.answers) != 1:
                raise ValueError(f"its answer is {row.answers!r:.60}, but should name one option")
            if not as_scalar(row.answers[0], "answer").strip():
                raise ValueError("its answer is empty")
            readings = row.options.readings(row.answers[0])
            ways = [way for way in ways or readings if way in readings]
            if not ways:
                raise ValueError(
                    f"the answer {row.answers[0]!r:.60} names none of its {len(row.options.texts)} options "
                    f"in {column!r}. Every row must give the option's letter, or its text, or its index from 0"
                )
            read.append((replace(row, asked=row.asked.with_options(row.options)), readings))
    assert ways
    return [replace(row, answers=[readings[ways[0]]]) for row, readings in read]


def _name_odd_answers(judged: list[tuple[str, str, str]]) -> None:
    """Names a row of each rarer kind, given each reference's judge, place and text. A spoiled number is refused."""
    others = [(where, reference) for judge, where, reference in judged if judge != "number"]
    if 0 < len(others) < len(judged) and all(is_spoiled_number(reference) for _, reference in others):
        where, reference = others[0]
        raise UserError(
            f"{where}: the answer {reference!r:.60} stands among numbers, but cannot be read as one. "
            "Write it as in -1234.5, or compare the answers as texts with --judge exact."
        )
    for judge, count in Counter(judge for judge, _, _ in judged).most_common()[1:]:
        where, reference = next((where, reference) for own, where, reference in judged if own == judge)
        warn(f"{where}: the answer {reference!r:.60} gets the judge {judge}, as only {count} of {len(judged)} do.")


def _check_options_are_shown(first: _StoredRow, rows: list[_Row], columns: Columns) -> None:
    """Raises if the answers are letters, the questions list no options, and other columns may hold them."""
    used = {path.partition(".")[0] for path in (*rows[0].asked.columns, plain_name(columns.answer))}
    unread = [str(column) for column in first.stored if plain_name(column) not in (*used, *_NUMBERS_A_ROW)]
    showing = sum(bool(_SHOWS_OPTIONS.search(transcript(row.asked.turns))) for row in rows)
    if unread and showing < len(rows) / 2:
        raise UserError(
            f"{first.where}: the answers are letters, but the questions list no options. These columns are not read: "
            f"{', '.join(unread)[:400]}. Name those with the options, as in --options first,second,third. "
            f"If there are none, add --question {columns.question}."
        )


def _as_template(rows: list[_Row], question: str) -> str:
    """Returns the column that the questions were read from, or a template if there are several."""
    used = {column for row in rows for column in row.asked.columns}
    if used == {question}:
        return question
    return "\n\n".join(f"{{{column}}}" for column in dict.fromkeys((*QUESTION_PARTS, question)) if column in used)


def _references(answers: list[Any], column: str, is_for_function: bool) -> list[str]:
    """Returns the answers that are right. A user's function gets a text as it is, and an object as JSON."""
    references = []
    for value in answers:
        if is_for_function and isinstance(value, dict | list):
            references.append(json.dumps(value, default=str))
        else:
            text = as_scalar(value, column).strip()
            references.append(text if is_for_function else worked_answer(text))
    if not (references and all(references)):
        raise ValueError(f"the answer in {column!r} is empty")
    return references
