"""The sources of tasks.

Each returns one awaitable for each of a document's tasks, so that a task can be solved while others are being made.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

import regex

from megatron_alive.base.plugins import call_plugin, plugin_fault
from megatron_alive.base.seeds import derive_seed
from megatron_alive.base.tasks import off_the_loop
from megatron_alive.corpus.document import Document
from megatron_alive.objective.samples import Ids
from megatron_alive.rollout.endpoint import Ask
from megatron_alive.selfplay.coding import coding_task
from megatron_alive.selfplay.episode import Output
from megatron_alive.selfplay.masking import Invalid, Masked, Masker
from megatron_alive.selfplay.parsing import read_last
from megatron_alive.selfplay.sampler import Place, Sampler
from megatron_alive.text.templates import as_message
from megatron_alive.text.thinking import strip_thinking
from megatron_alive.text.words import WORD

Construction = tuple[Output, Masked | Invalid]
Constructor = Callable[[Document, Masker, list[Place]], list[Awaitable[Construction]]]
# What a user can plug in. It returns a span to hide, a whole (query, target), or None.
TaskSource = Callable[[Document, random.Random], Any]


def sampled(sampler: Sampler, author: str) -> Constructor:
    """Returns a constructor that samples each span from a model, and records `author` as its writer."""

    def build_prompt(document: Document) -> Ids:
        return sampler.prompts.build("constructor", document=document.text)

    def construct(document: Document, masker: Masker, places: list[Place]) -> list[Awaitable[Construction]]:
        prompt = asyncio.ensure_future(off_the_loop(build_prompt, document))

        async def construct_one(place: Place) -> Construction:
            output = await sampler.sample("constructor", await prompt, place)
            span = read_last(sampler.prompts.config.constructor.pattern, output.without_thinking)
            return replace(output, author=author), masker.hide(span)

        return [construct_one(place) for place in places]

    return construct


def external(ask: Ask, template: str, pattern: str) -> Constructor:
    """Returns a constructor that asks an endpoint for each span. Its outputs are not trained on."""

    def construct(document: Document, masker: Masker, places: list[Place]) -> list[Awaitable[Construction]]:
        message = as_message(template, {"document": document.text})

        async def construct_one(place: Place) -> Construction:
            reply = await ask(message, str(place))
            output = Output("external", reply.text, strip_thinking(reply.text), reply.cut_off)
            return output, masker.hide(read_last(pattern, output.without_thinking))

        return [construct_one(place) for place in places]

    return construct


def programmed(source: TaskSource) -> Constructor:
    """Returns a constructor that calls a function, which may be async, for each task."""

    async def construct_one(document: Document, masker: Masker, place: Place) -> Construction:
        task = await call_plugin("The task source", source, document, random.Random(derive_seed(place)))
        if task is None or isinstance(task, str):
            span = task or ""
            return Output("program", span, span), masker.hide(task)
        if not (isinstance(task, tuple) and [type(item) for item in task] == [str, str]):
            cause = f"returned {task!r:.80}, not a span, a (query, target) or None."
            raise plugin_fault("selfplay.constructor", cause, [document])
        query, target = task
        return Output("program", target, target), Masked(query, target, masker.mask)

    def construct(document: Document, masker: Masker, places: list[Place]) -> list[Awaitable[Construction]]:
        return [construct_one(document, masker, place) for place in places]

    return construct


def random_span(longest: int) -> TaskSource:
    """Returns a source of random spans, of at most `longest` words and at most a third of the document's."""

    def choose(document: Document, rng: random.Random) -> str | None:
        words = list(regex.finditer(WORD, document.text))
        if not words:
            return None
        length = rng.randint(1, max(1, min(longest, len(words) // 3)))
        first = rng.randint(0, len(words) - length)
        return document.text[words[first].start() : words[first + length - 1].end()]

    return choose


def fixed_question(form: str, runs_tests: bool = False) -> Constructor:
    """Returns a constructor that makes one task of each record, from its own question.

    A mask stands for the answer, so that every template for masked documents serves.
    """

    async def construct_one(document: Document, mask: str) -> Construction:
        target = document.answer or strip_thinking(document.solution).strip()
        query = as_message(form, {"question": document.question, "mask": mask}, guarded=False)
        output = Output("data", "", "")
        if runs_tests and (coding := await off_the_loop(coding_task, document, mask)):
            return output, coding
        if not (document.question and target):
            return output, Invalid.NO_SPAN
        return output, Masked(query, target, mask)

    def construct(document: Document, masker: Masker, _places: list[Place]) -> list[Awaitable[Construction]]:
        return [construct_one(document, masker.mask)]

    return construct
