"""Chooses the columns of a user's own benchmark."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from megatron_alive.base.errors import UserError
from megatron_alive.config.schema import CustomBenchmark
from megatron_alive.corpus.columns import Record, column_of, plain_name, value_at
from megatron_alive.corpus.options import option_columns
from megatron_alive.corpus.questions import ANSWERS, QUESTIONS, is_filled, spelled, template_columns

REFERENCES = (*ANSWERS, "solution")


@dataclass(frozen=True)
class Columns:
    question: str  # a column, or a template over several
    answer: str
    options: str  # a column, several with commas between them, or empty


@dataclass(frozen=True)
class StoredRow:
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


def could_be_header(custom: CustomBenchmark, columns: Iterable[str]) -> bool:
    """Tells whether these top-level names include a question's and an answer's."""
    names = set(map(plain_name, columns))

    def has_any(paths: Iterable[str]) -> bool:
        return any(column_of(plain_name(path), names) for path in paths)

    questions = template_columns(custom.question) or [custom.question]
    has_question = has_any(questions if custom.question else QUESTIONS)
    return has_question and has_any([custom.answer] if custom.answer else REFERENCES)


def choose_columns(name: str, custom: CustomBenchmark, rows: Sequence[StoredRow]) -> Columns:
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


def _usual(names: Sequence[str], rows: Sequence[StoredRow]) -> str:
    """Returns the first of the names that any row fills, or else the first that is there at all."""
    filled = (name for name in names if any(is_filled(row.record, name) for row in rows))
    return next(filled, "") or next(filter(rows[0].has, names), "")
