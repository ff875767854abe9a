"""Worst-case texts for the patterns that read answers, spans and reviews. A size is a number of characters."""

from collections.abc import Callable

import regex

from megatron_alive.corpus.columns import nested
from megatron_alive.evaluation import questbench
from megatron_alive.evaluation.benchmarks import BENCHMARKS
from megatron_alive.selfplay.masking import Masker
from megatron_alive.selfplay.parsing import read_last, read_review
from megatron_alive.text import templates
from megatron_alive.text.boxes import final_answer
from megatron_alive.text.default_prompts import tagged
from megatron_alive.text.matching import exact_match
from megatron_alive.text.quantities import with_scales
from megatron_alive.text.thinking import strip_thinking
from megatron_alive.text.words import WORD
from tools.bench.growth_files import Case, Work

Reader = Callable[[str], object]


def on(function: Reader, unit: str, before: str = "", after: str = "") -> Case:
    """Returns a case that calls `function` on `unit`, repeated up to the size, between `before` and `after`."""

    def case(size: int) -> Work:
        text = before + unit * max(1, size // len(unit)) + after
        return lambda: function(text)

    return case


def scored(name: str) -> Reader:
    def score(output: str) -> bool:
        answer = BENCHMARKS[name].judge.read(output, False)
        return answer is not None and BENCHMARKS[name].judge.matches(answer, "C")

    return score


def number(output: str) -> object:
    return BENCHMARKS["gsm8k"].judge.read(output, False)


def hidden(span: str) -> Reader:
    return lambda document: Masker(document, "[MASK]", 1.0, False).hide(span)


def half_hidden(document: str) -> object:
    return Masker(document, "[MASK]", 1.0, False).hide(document[: len(document) // 2])


def numbered_masks(size: int) -> Work:
    document = "cat [MASK] " + " ".join(f"[MASK{n}]" for n in range(size // 12))
    return lambda: hidden("cat")(document)


def nested_delimiters(size: int) -> Work:
    text = "\\(" * (size // 4) + "x" + "\\)" * (size // 4)
    return lambda: exact_match(text, "x")


INPUTS = {
    "answer: a list as text": on(nested, "'tin' ", before="[", after="]"),
    "solution: a long closing heading": on(final_answer, "\\a{a ", before="#### "),
    "answer: digits before no scale": on(with_scales, "1,111"),
    "thinking: unfinished markers": on(strip_thinking, "<|begin_of_"),
    "answer: #### then spaces": on(number, " ", before="####", after="x"),
    "answer: lines of spaces and hashes": on(number, " #*"),
    "answer: unclosed boxes": on(number, "\\boxed{"),
    "answer: markers before unclosed formulas": on(scored("mmlu-pro"), "answer is \\[ because "),
    "answer: empty markers": on(scored("mmlu-pro"), "Answer: "),
    "answer: a list of letters": on(scored("mmlu-pro"), "(C), ", before="The answer is "),
    "answer: digits and commas": on(number, "1,11", before="The answer is about "),
    "answer: spaces inside words": on(scored("bbeh"), " ", before="\\boxed{a", after="b}"),
    "exact match: a run of quotes": on(lambda text: exact_match(text, "x"), '"'),
    "exact match: quotes around a word": on(lambda text: exact_match(text, "x"), '"', before="a", after="b"),
    "exact match: nested delimiters": nested_delimiters,
    "exact match: combining marks": on(lambda text: exact_match(text, "x"), "\u0315\u0300", before="a"),
    "masking: one long number": on(hidden("7"), "1", before="7 "),
    "masking: groups of thousands": on(hidden("7"), ",111", before="7 1"),
    "masking: a repeating span": on(half_hidden, "ab "),
    "masking: one long word": on(hidden("a"), "a", before="a \\"),
    "masking: numbered masks in the text": numbered_masks,
    "words: one long word": on(lambda text: regex.findall(WORD, text), "a1.1"),
    "span: unclosed tags": on(lambda text: read_last(tagged("span"), text), "<span>x"),
    "answer tag: never closed": on(lambda text: read_last(tagged("answer"), text), "x", before="<answer>"),
    "review: many scores": on(lambda text: read_review(tagged("score"), text, text, True), "<score>1</score>"),
    "review: a long score": on(lambda text: read_review(tagged("score"), text, "", True), "1", "<score>", "x</score>"),
    "thinking: unclosed blocks": on(strip_thinking, "<think>"),
    "template: unclosed fields": on(templates.parse, "{aaaaaaa"),
    "template: unclosed column": on(templates.COLUMN_FIELD.findall, "a ", before="{{"),
    "options: a long list without commas": on(questbench.literal, "'tin' ", before="[", after="]"),
}
