"""How a record's columns become a document: as the user says, by a preset, or by their usual names."""

import hashlib
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from megatron_alive.config.schema import SourceConfig
from megatron_alive.corpus.chats import ASSISTANT, CHATS, is_chat, read_turns, transcript
from megatron_alive.corpus.chunking import is_scrap
from megatron_alive.corpus.columns import Record, clean_text, column_of, from_json, plain_name, value_at
from megatron_alive.corpus.document import Document, last_mention
from megatron_alive.corpus.patches import reverse_patch
from megatron_alive.text.templates import COLUMN_FIELD

# The usual names of each kind of column, in order of preference.
TEXTS = ("text", "content", "document", "body", "article", "passage", "paragraph", "context", "code")
QUESTIONS = ("question", "problem", "prompt", "instruction", "query", "input")
SOLUTIONS = ("solution", "response", "completion", "output")
ANSWERS = ("answer", "final_answer", "target")
PASSAGES = (*TEXTS, "input")  # what several records may be about
VERL_COLUMNS = ("reward_model", "extra_info")
GROUND_TRUTH = "reward_model.ground_truth"
PYTHON_3 = 3  # the number of that language in the CodeContests dataset
_BOX = "\\boxed{"
_BRACE = re.compile(r"\\boxed\{|[{}]")


@dataclass(frozen=True)
class Layout:
    """Says which columns of a record are read, and how they become a document."""

    columns: tuple[str, ...]  # the columns or paths that a record must have, as `plain_name` gives them
    build: Callable[[Record], Document]
    optional: tuple[str, ...] = ()  # those that are also read if they are there

    def lacking(self, names: set[str]) -> list[str]:
        """Returns those of `columns` that are neither among these names nor a path into one of them."""
        return [path for path in self.columns if column_of(path, names) is None]


def as_text(record: Record, column: str) -> str:
    """Returns a column's value as text, which is empty if it is missing. Raises ValueError if it cannot be text."""
    value = value_at(record, column)
    if is_chat(value):
        return transcript(read_turns(value, column))
    if isinstance(value, list) and all(isinstance(part, str) for part in value):
        value = "\n".join(value)
    if value is None or value != value:  # pandas writes a missing text as NaN
        return ""
    if type(value) not in (str, int, float, bool):
        advice = ""
        if isinstance(value, dict | list) and value:
            advice = f". Name a part of it, such as {column}.{next(iter(value)) if isinstance(value, dict) else 0}"
        raise ValueError(f"{column!r} should be text, but is a {type(value).__name__}{advice}")
    return clean_text(str(value))


def final_answer(solution: str) -> str:
    """Returns what follows GSM8K's `####`, or else what is in the last `\\boxed{}`, or else an empty string."""
    last_line = solution.rstrip().rpartition("\n")[2]
    if last_line.startswith("####") and last_line != "####":
        return last_line.removeprefix("####").strip()
    return _last_box(solution).strip()


def _last_box(text: str) -> str:
    """Returns the content of the `\\boxed{}` that closes last, or an empty string."""
    if _BOX not in text:
        return ""
    start = end = 0
    unclosed: list[int | None] = []  # for each open brace, where its content starts if it is a box's
    for brace in _BRACE.finditer(text, text.index(_BOX)):
        if brace[0] != "}":
            unclosed.append(brace.end() if brace[0] == _BOX else None)
        elif unclosed and (content := unclosed.pop()) is not None:
            start, end = content, brace.start()
    return text[start:end]


def _group(record: Record, columns: Iterable[str], question: str = "") -> str:
    """Returns a hash of the passage that these columns hold, or else of the question, or else an empty string."""
    passages = (as_text(record, column) for column in PASSAGES if column in columns)
    # A few words, such as "N/A", only fill the column.
    return _hashed(next((passage for passage in passages if not is_scrap(passage)), question))


def _hashed(text: str) -> str:
    return hashlib.sha256(text.strip().encode()).hexdigest()[:16] if text else ""


def template_columns(template: str) -> tuple[str, ...]:
    return tuple(plain_name(column) for _escaped, column in COLUMN_FIELD.findall(template) if column)


def _filled(template: str, record: Record) -> str:
    def replacement(found: re.Match[str]) -> str:
        escaped, column = found.groups()
        return "{" + escaped + "}" if escaped else as_text(record, plain_name(column))

    return COLUMN_FIELD.sub(replacement, template)


def _paragraphs(texts: Iterable[str]) -> str:
    """Joins the texts that are not empty, with a blank line between them."""
    return "\n\n".join(text for text in texts if text)


def _one_column(column: str) -> Layout:
    def build(record: Record) -> Document:
        if is_chat(value_at(record, column)):
            return _chat(record, column, solution="", answer="")
        return Document(as_text(record, column), is_code=column == "code")

    return Layout((column,), build)


def _question_and_answer(
    question_from: str, solution_column: str | None, answer_column: str | None, is_chat_column: bool = False
) -> Layout:
    """Returns the layout of question-and-answer records. `question_from` is a column or a template.

    A question may always be a chat. With `is_chat_column`, it must be one.
    """
    in_template = template_columns(question_from)
    question_columns = () if in_template else _with_companions(question_from)

    def build(record: Record) -> Document:
        has_turns = is_chat_column or is_chat(value_at(record, question_from))
        is_verl = "reward_model" in record and (has_turns or answer_column == GROUND_TRUTH)
        solution = as_text(record, solution_column).strip() if solution_column else ""
        if is_verl and answer_column in (None, GROUND_TRUTH):
            answer = _ground_truth(record)
        else:
            answer = as_text(record, answer_column).strip() if answer_column else ""
        if is_verl and not solution:
            solution = _solution_in_extra_info(record, answer)
        if has_turns:
            return _chat(record, question_from, solution, answer)
        if in_template:
            question = _filled(question_from, record).strip()
        else:
            question = _paragraphs(as_text(record, column).strip() for column in question_columns)
        group = _group(record, in_template or question_columns, question)
        return replace(_answered_question(question, solution, answer), group=group)

    required = list(in_template or [question_from])
    required += [column for column in (solution_column, answer_column) if column]
    return Layout(tuple(required), build, optional=question_columns + VERL_COLUMNS)


def _chat(record: Record, column: str, solution: str, answer: str) -> Document:
    """Returns a chat as a question. A last turn that is the assistant's is its solution, unless one is given."""
    turns = read_turns(value_at(record, column), column)
    if len(turns) > 1 and turns[-1].label == ASSISTANT:
        reply = turns.pop()
        solution = solution or reply.text
    question = transcript(turns)
    label = f"{ASSISTANT}: " if len(turns) > 1 else ""
    return replace(_answered_question(question, solution, answer, label), group=_hashed(question))


def _ground_truth(record: Record) -> str:
    """Returns the answer of a record of verl's. Of a list of right answers, it is the first."""
    is_list = isinstance(value_at(record, GROUND_TRUTH), list)
    return as_text(record, f"{GROUND_TRUTH}.0" if is_list else GROUND_TRUTH).strip()


def _solution_in_extra_info(record: Record, answer: str) -> str:
    """Returns the worked solution that a record of verl's may have. Its GSM8K files call that the answer."""
    extra = from_json(record.get("extra_info"))
    for name in (*SOLUTIONS, "answer"):
        if isinstance(extra, dict) and isinstance(extra.get(name), str):
            text = as_text(extra, name).strip()
            if text != answer and (final_answer(text) or not is_scrap(text)):
                return text
    return ""


def _with_companions(question_column: str) -> tuple[str, ...]:
    """Returns the columns that make up a question: any passage before it, and any input after an instruction."""
    if question_column == "context":
        return ("context",)
    if question_column == "instruction":
        return ("context", "instruction", "input")
    return ("context", question_column)


def _answered_question(question: str, solution: str, answer: str, label: str = "") -> Document:
    """Returns a document whose text is the question, the solution, and the answer unless the solution states it.

    `label` is put before whatever follows the question.
    """
    if not solution and re.search(r"(?m)^####|\\boxed", answer) and final_answer(answer):
        solution, answer = answer, ""  # It is a worked solution under another name.
    reply = solution if last_mention(answer, solution) else _paragraphs([solution, answer])
    text = _paragraphs([question, label + reply if reply else ""]) if question else ""
    return Document(text, question, solution, answer or final_answer(solution))


def _code(question: str, solution: str, separator: str) -> Document:
    """Returns a document of a programming problem and its solution. Its text is empty if either is missing."""
    text = question + separator + solution if question.strip() and solution.strip() else ""
    return Document(text, question, solution, is_code=True, group=_hashed(question))


def _code_contests(record: Record) -> Document:
    """Pairs a problem with its first solution in Python 3. A problem that has none is skipped."""
    solutions = record.get("solutions") or {"language": [], "solution": []}
    if not isinstance(solutions, dict) or not {"language", "solution"} <= solutions.keys():
        raise ValueError("'solutions' should hold the lists 'language' and 'solution'")
    pairs = zip(solutions["language"], solutions["solution"], strict=True)
    python = next((code for language, code in pairs if language == PYTHON_3), "")
    return _code(as_text(record, "description").strip(), python.replace("\r\n", "\n"), "\n\n")


def _swe_smith(record: Record) -> Document:
    """Pairs an issue with its fix. The stored patch puts the bug in, so the fix is its reverse."""
    return _code(as_text(record, "problem_statement").strip(), reverse_patch(as_text(record, "patch")), "\n\n")


def _function_completion(record: Record) -> Document:
    return _code(as_text(record, "prompt"), as_text(record, "canonical_solution"), "")


@dataclass(frozen=True)
class Preset:
    dataset: str
    layout: Layout
    subset: str = ""


PRESETS = {
    "wikipedia": Preset("wikimedia/wikipedia", _one_column("text"), "20231101.en"),
    "big-math": Preset("SynthLabsAI/Big-Math-RL-Verified", _question_and_answer("problem", None, "answer")),
    "webinstruct": Preset("TIGER-Lab/WebInstruct-verified", _question_and_answer("question", None, "answer")),
    "numinamath": Preset("AI-MO/NuminaMath-CoT", _question_and_answer("problem", "solution", None)),
    "code-contests": Preset("deepmind/code_contests", Layout(("description", "solutions"), _code_contests)),
    "swe-smith": Preset("SWE-bench/SWE-smith", Layout(("problem_statement", "patch"), _swe_smith)),
}
MATHS_PRESETS = ("big-math", "webinstruct", "numinamath")
CODE_LAYOUTS = (
    PRESETS["code-contests"].layout,
    PRESETS["swe-smith"].layout,
    Layout(("prompt", "canonical_solution"), _function_completion),
)


def _templated(template: str, underneath: Layout | None, legacy: bool) -> Layout:
    """Returns a layout whose text comes from the template. `underneath` still finds any question and answer."""
    columns = template_columns(template)
    optional = underneath.columns + underneath.optional if underneath else ()

    def build(record: Record) -> Document:
        text = _filled(template, record)
        document = Document("")
        if underneath and not (legacy and any(is_chat(record.get(column)) for column in optional)):
            with suppress(ValueError):
                document = underneath.build(record)
        group = _group(record, columns, document.question if document.question in text else "")
        has_text = any(as_text(record, column).strip() for column in columns)
        return replace(document, text=text if has_text else "", group=group)

    return Layout(columns, build, optional)


def wanted_layout(source: SourceConfig, columns: Iterable[object], legacy: bool = False) -> Layout | None:
    """Chooses the layout for records with these columns. It may need columns that are not among them.

    Returns None if the settings ask for no layout, and no column has a usual name. With `legacy`, a chat beside a
    text or a template gives the document no question, as in the first release.
    """
    names = set(map(plain_name, columns))
    if source.column:
        return _one_column(plain_name(source.column))
    if legacy and (source.template or "text" in names):
        names -= {*CHATS, *VERL_COLUMNS}
    question_layout = _question_layout(source, names)
    chat_layout = _chat_layout(names)
    underneath = question_layout or chat_layout
    if source.template:
        return _templated(source.template, underneath, legacy)
    if underneath and "text" in names and not (source.preset or _names_a_part(source)):
        return _templated("{text}", underneath, legacy)
    if question_layout:
        return question_layout
    text_column = _first_present(TEXTS, names)
    return _one_column(text_column) if text_column else chat_layout


def _names_a_part(source: SourceConfig) -> bool:
    return bool(source.question or source.solution or source.answer)


def _question_layout(source: SourceConfig, names: set[str]) -> Layout | None:
    """Returns the preset's layout, or one for code or for questions and answers if the settings or names show one."""
    if source.preset:
        return PRESETS[source.preset].layout
    is_asked_for = _names_a_part(source)
    if not is_asked_for:
        for layout in CODE_LAYOUTS:
            if names.issuperset(layout.columns):
                return layout

    is_template = "{" in source.question
    named_question = source.question if is_template else plain_name(source.question)
    question = named_question or _first_present(QUESTIONS, names)
    solution = plain_name(source.solution) or _first_present(SOLUTIONS, names)
    answer = plain_name(source.answer) or _first_present(ANSWERS, names)
    has_usual_names = question and (solution or answer)
    if not (is_asked_for or has_usual_names):
        return None
    if not question and (chat := _first_present(CHATS, names)):
        return _question_and_answer(chat, solution, answer, is_chat_column=True)
    if not answer and "reward_model" in names and (source.solution or not solution):
        answer = GROUND_TRUTH
    # A column that was not found gets its most usual name, so that the caller reports it as missing.
    if not (solution or answer or question in CHATS):
        answer = "answer"
    return _question_and_answer(question or "question", solution, answer)


def _chat_layout(names: set[str]) -> Layout | None:
    """Returns the layout of chat records, or of verl's, if the names show one."""
    if chat := _first_present(CHATS, names):
        solution, answer = _first_present(SOLUTIONS, names), _first_present(ANSWERS, names)
        return _question_and_answer(chat, solution, answer, is_chat_column=True)
    if "prompt" in names and column_of(GROUND_TRUTH, names):
        return _question_and_answer("prompt", None, GROUND_TRUTH)
    return None


def _first_present(usual_names: Iterable[str], names: set[str]) -> str | None:
    return next((name for name in usual_names if name in names), None)
