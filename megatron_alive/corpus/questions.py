"""Reads a record's question and its right answers, for training and for evaluation alike."""

import json
import re
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from typing import Any

from megatron_alive.corpus.chats import CHATS, SYSTEM, USER, Turn, is_chat, read_turns, transcript
from megatron_alive.corpus.chunking import is_scrap
from megatron_alive.corpus.columns import Record, as_scalar, column_of, nested, plain_name, value_at
from megatron_alive.corpus.document import last_mention
from megatron_alive.corpus.options import Options
from megatron_alive.text.boxes import final_answer
from megatron_alive.text.templates import COLUMN_FIELD
from megatron_alive.text.thinking import strip_thinking

GROUND_TRUTH = "reward_model.ground_truth"
# The usual names of each kind of column, in order of preference. verl's own files have the first of each.
QUESTIONS = ("prompt", "question", "problem", *CHATS, "instruction", "query", "input")
ANSWERS = (GROUND_TRUTH, "answer", "final_answer", "ground_truth", "target", "answers", "answer_key", "answerkey")
PASSAGES = ("context", "passage", "paragraph", "article", "story", "document", "body", "content", "text")
# The columns that make up a question, in the order in which they are joined. A `query` beside another
# question may be its solution in SQL.
QUESTION_PARTS = (*PASSAGES, "instruction", "prompt", "question", "problem", "input")
# These may also hold the whole record written out, with its answer.
_MAY_BE_WHOLE = ("document", "body", "content", "text")
# The first column of a series whose name does not say that it holds options.
_MAY_BE_VALUES = re.compile(r"a|(?:op|ans|answer)[_.]?\d")
_NUMBER = re.compile(r"-?[\d.]+")
MOST_OPERANDS = 3  # as a quadratic's a, b and c


@dataclass(frozen=True)
class Asked:
    """Holds what a record asks: a text, or a chat."""

    turns: list[Turn]  # A text is one turn of the user's.
    is_chat: bool
    columns: tuple[str, ...]  # those that it was read from

    def with_options(self, options: Options | str) -> "Asked":
        """Lists the options below the user's last turn. A text lists them itself."""
        turns = list(self.turns)
        if places := [place for place, turn in enumerate(turns) if turn.label == USER]:
            question = turns[places[-1]].text
            listed = paragraphs([question, options]) if isinstance(options, str) else options.below(question)
            turns[places[-1]] = Turn(USER, listed)
        return replace(self, turns=turns)


def first_present(usual_names: Iterable[str], names: Iterable[str]) -> str:
    """Returns the first of the usual names or paths that these columns have, or an empty string."""
    names = set(names)
    return next((name for name in usual_names if column_of(name, names)), "")


def is_filled(record: Record, path: str) -> bool:
    try:
        value = value_at(record, path)
    except ValueError:
        return False
    return value == value and value not in (None, []) and bool(str(value).strip())  # NaN is not equal to itself.


def spelled(path: str, names: Container[str]) -> str:
    """Returns a path as a record with these columns has it. A name that is spelled exactly so wins."""
    return path if path in names else plain_name(path)


def as_text(record: Record, column: str) -> str:
    """Returns a column's value as text, which is empty if it is missing. Raises ValueError if it cannot be text."""
    value = value_at(record, column)
    if is_chat(value):
        return transcript(read_turns(value, column))
    if isinstance(value, list) and all(isinstance(part, str) for part in value):
        value = "\n".join(value)
    return as_scalar(value, column)


def template_columns(template: str) -> tuple[str, ...]:
    """Returns the columns in a template, or none if it is only a column's name."""
    return tuple(plain_name(column) for _escaped, column in COLUMN_FIELD.findall(template) if column)


def filled(template: str, record: Record) -> str:
    def replacement(found: re.Match[str]) -> str:
        escaped, column = found.groups()
        return "{" + escaped + "}" if escaped else as_text(record, spelled(column, record))

    return COLUMN_FIELD.sub(replacement, template)


def paragraphs(texts: Iterable[str]) -> str:
    """Joins the texts that are not empty, with a blank line between them."""
    return "\n\n".join(text for text in texts if text)


def read_question(record: Record, source: str, beside: Container[str], as_prompt: bool = False) -> Asked:
    """Reads the question in a column or a template, and joins to it those of the columns `beside` that add to it.

    Raises ValueError for a value that it does not understand. `as_prompt` is that of `read_turns`.
    """
    if in_template := template_columns(source):
        return Asked([Turn(USER, filled(source, record).strip())], False, in_template)
    value = nested(value_at(record, source))
    if source in CHATS or is_chat(value):
        return _chat(record, source, read_turns(value, source, as_prompt), beside)
    own = question_part(record, source)
    texts = {
        column: question_part(record, column) for column in QUESTION_PARTS if column in beside and column in record
    }
    texts = {column: text for column, text in texts.items() if column == source or _adds(column, text, own, own)}
    texts[source] = own
    text = paragraphs(texts.values()) if own else ""
    return Asked([Turn(USER, text)], False, tuple(texts))


def _chat(record: Record, column: str, turns: list[Turn], beside: Container[str]) -> Asked:
    """Puts any passage that a chat lacks before its first question."""
    first = next((place for place, turn in enumerate(turns) if turn.label != SYSTEM), None)
    if first is None:
        return Asked(turns, True, (column,))
    whole, question = transcript(turns), turns[first]
    texts = {name: question_part(record, name) for name in PASSAGES if name in beside and name in record}
    texts = {name: text for name, text in texts.items() if _adds(name, text, question.text, whole)}
    turns[first] = Turn(question.label, paragraphs([*texts.values(), question.text]))
    return Asked(turns, True, (*texts, column))


def question_part(record: Record, column: str) -> str:
    """Returns a part of a question. A table may hold a list of its paragraphs as text."""
    value = nested(value_at(record, column))
    if column in ("input", "document") and _is_structured(value_at(record, column)):
        return json.dumps(value, ensure_ascii=False, default=str)
    is_list = column in PASSAGES and isinstance(value, list) and all(isinstance(item, str) for item in value)
    return as_text({column: value} if is_list else record, column).strip()


def _is_structured(value: Any) -> bool:
    """Tells whether a value is an object, or a list that is neither a chat nor of texts."""
    if isinstance(value, list):
        return not is_chat(value) and not all(isinstance(item, str) for item in value)
    return isinstance(value, dict)


def _adds(column: str, text: str, question: str, whole: str) -> bool:
    """Tells whether a column says what the question does not."""
    is_material = column in PASSAGES or column == "input"
    if not text or (text.isdecimal() and column != "input"):  # It only numbers the question or its passage.
        return False
    if column in _MAY_BE_WHOLE and _repeats(text, question):
        return False
    # A few words may also stand in the question by chance.
    return not _repeats(whole, text) or (is_material and is_scrap(text))


def _repeats(text: str, part: str) -> bool:
    return last_mention(" ".join(part.split()), " ".join(text.split())) is not None


def shows_values(asked: Asked, columns: tuple[str, ...], options: Options, answer: Any) -> bool:
    """Tells columns such as a and b, or op1 and op2, that hold a question's values from those that hold its options."""
    readings = options.readings(answer)
    if len(columns) < 2 or not _MAY_BE_VALUES.fullmatch(columns[0]) or "loose letter" in readings:
        return False
    are_few_numbers = len(columns) <= MOST_OPERANDS and all(map(_NUMBER.fullmatch, options.texts))
    return not readings or are_few_numbers or all(_repeats(transcript(asked.turns), text) for text in options.texts)


def stored_answers(record: Record, column: str) -> list[Any]:
    """Returns each right answer in a column, which holds one, or a list of them, or such a list as text."""
    stored = value_at(record, column)
    value = nested(stored)
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # SQuAD's form
        return value["text"]
    if not isinstance(value, list) or is_chat(value):
        return [stored]
    if value and all(isinstance(item, dict) and "text" in item for item in value):
        return [item["text"] for item in value]
    # As text, [1, 2] is an interval or a vector, and [] or [5] may be what a program prints.
    is_wrapped = len(value) == 1 and column != "answer"
    is_list = not isinstance(stored, str) or is_wrapped or {type(item) for item in value} == {str}
    return value if is_list else [stored]


def worked_answer(text: str) -> str:
    """Returns the result of a text that stands in an answer's column, but may be a worked solution."""
    return final_answer(text, is_answer=True) or strip_thinking(text).strip()
