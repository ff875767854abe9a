"""The judges that a user can choose: how each finds the answer in an output, and compares it with a reference."""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from megatron_alive.base.errors import PluginError
from megatron_alive.base.plugins import call_plugin, check_signature, load_plugin
from megatron_alive.evaluation import answers, letters, numbers
from megatron_alive.evaluation.benchmarks import ANSWER_WANTED, BENCHMARKS, LETTER_WANTED
from megatron_alive.evaluation.references import judge_for
from megatron_alive.selfplay.parsing import read_last
from megatron_alive.text.boxes import plain
from megatron_alive.text.formulas import same_formula
from megatron_alive.text.matching import exact_match

JUDGE_ARGUMENTS = ("answer", "target")
Reader = Callable[[str, bool], str | None]  # finds the answer, given an output and whether it was cut off


@dataclass(frozen=True)
class Judge:
    read: Reader
    matches: Callable[[str, str], Any]  # takes an answer and a reference; a user's judge is a coroutine function
    wanted: str = ANSWER_WANTED  # what the usual prompt asks to be put into the box


def _or_whole_output(read: Reader) -> Reader:
    """Makes a reader take all of a finished output that states no answer, since a prompt may ask for no more."""

    def read_or_whole(output: str, cut_off: bool) -> str | None:
        answer = read(output, cut_off)
        if answer is None and not cut_off:
            return output.strip() or None
        return answer

    return read_or_whole


def _same_text(answer: str, reference: str) -> bool:
    return exact_match(answer, reference) or exact_match(plain(answer), reference)


JUDGES = {
    "exact": Judge(_or_whole_output(answers.final_answer), _same_text),
    "number": Judge(numbers.final_number, same_formula),
    "letter": Judge(_or_whole_output(letters.final_letter), letters.same_letter, LETTER_WANTED),
    "formula": Judge(_or_whole_output(answers.final_answer), same_formula),
}


class _Answer(str):
    """Is the answer as `exact` reads it, and keeps the output for a judge that reads in another way."""

    output: str
    cut_off: bool


def _read_for_any_judge(output: str, cut_off: bool) -> str | None:
    if (found := JUDGES["exact"].read(output, cut_off)) is None:
        return None
    answer = _Answer(found)
    answer.output, answer.cut_off = output, cut_off
    return answer


def _matches_by_kind(answer: str, reference: str) -> bool:
    judge = JUDGES[judge_for(reference)]
    own = judge.read(answer.output, answer.cut_off) if isinstance(answer, _Answer) else answer
    return own is not None and judge.matches(own, reference)


# For references of several kinds. Each gets the verdict that it would get in a file of its own kind.
MIXED = Judge(_read_for_any_judge, _matches_by_kind)


def usual_judge(benchmark: str) -> Judge:
    """Returns the judge that a built-in benchmark comes with."""
    return Judge(BENCHMARKS[benchmark].read, BENCHMARKS[benchmark].judge, BENCHMARKS[benchmark].wanted)


def load_judge(name: str) -> Judge:
    """Returns a judge by its name, or one that calls the user's FILE:FUNCTION."""
    if name in JUDGES:
        return JUDGES[name]
    check_signature(name, JUDGE_ARGUMENTS)
    function = load_plugin(name)

    async def matches(answer: str, reference: str) -> bool:
        given = f"the answer {answer!r:.200} and the target {reference!r:.200}"
        verdict = await call_plugin(f"The judge {name}", function, answer, reference)
        if not isinstance(verdict, bool | np.bool_):  # A score of -1.0, or the text "no", would count as right.
            raise PluginError(f"The judge {name} must return True or False, but returned {verdict!r:.80} for {given}.")
        return bool(verdict)

    return Judge(_or_whole_output(answers.final_answer), matches)


def with_pattern(judge: Judge, pattern: str) -> Judge:
    """Returns the judge, reading the answer from the last match of a regular expression."""
    return replace(judge, read=lambda output, _cut_off: read_last(pattern, output))


def judge_identity(name: str) -> str:
    """Returns what stored verdicts depend on. A user's function is known by its file's content, wherever that lies."""
    if ":" not in name:
        return name
    with suppress(TypeError, OSError):  # It has no source file.
        source = Path(inspect.getfile(inspect.unwrap(load_plugin(name)))).read_bytes()
        return f"{name.rpartition(':')[2]} (file {hashlib.sha256(source).hexdigest()[:12]})"
    return name
