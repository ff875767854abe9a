"""An eval set: questions with their prompts, and how their outputs are read and judged."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from megatron_alive.config.benchmarks import samples_for, sampling_for
from megatron_alive.config.schema import EvalConfig
from megatron_alive.objective.samples import Ids
from megatron_alive.sandbox.suites import Suite
from megatron_alive.text.thinking import Written

Reader = Callable[[str, bool], str | None]  # finds the answer, given a reply and whether it was cut off


class Turn(NamedTuple):
    role: str
    content: str


@dataclass(frozen=True)
class Question:
    id: int  # its place in its source, from 0
    text: str
    references: tuple[str, ...]
    group: int  # questions of one group are not independent
    earlier_turns: tuple[Turn, ...] = ()  # of a conversation, whose last turn is `text`
    request: str = ""  # follows `text` in the prompt
    # A programming problem has this. Its answers are saved without a verdict, which `judge_programs` then gives.
    tests: Callable[[], Suite] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Correcting:
    """How the model is asked to review an answer of its own, and then to answer again."""

    review_prompt: Callable[[Question, str], Ids]  # takes the solution
    review_tokens: int
    review_stop: tuple[str, ...]
    decode_review: Callable[[Sequence[int]], Written]
    second_prompt: Callable[[Question, str, str], Ids]  # takes the solution and its critique
    template_tokens: int  # the most that either prompt adds to the question, the solution and the critique


@dataclass(frozen=True)
class EvalSet:
    name: str
    questions: list[Question]
    prompts: list[Ids]
    max_tokens: int
    stop: tuple[str, ...]
    decode: Callable[[Sequence[int]], Written]
    read: Reader
    judge: Callable[[str, Question], Awaitable[bool]]
    protocol: dict[str, Any] = field(default_factory=dict)  # where it departs from the usual one
    samples: int = 1  # answers to each question
    temperature: float = 0.0
    top_p: float = 1.0
    readers: Mapping[int, Reader] = field(default_factory=dict)  # by id, for questions that `read` does not suit
    correcting: Correcting | None = None

    def asked_as(self, settings: EvalConfig) -> "EvalSet":
        """Returns the set with the sampling that the settings give it, and with any departure in its protocol."""
        samples = samples_for(settings, self.name)
        temperature, top_p = sampling_for(settings, self.name)
        protocol = dict(self.protocol)
        if settings.feedback:
            protocol["feedback"] = settings.feedback
        if samples != (settings.samples or 1):
            protocol |= {"samples": samples, "temperature": temperature}
        if (temperature, top_p) != (settings.temperature_for(samples), settings.top_p):
            protocol |= {"temperature": temperature, "top_p": top_p}
        return replace(self, samples=samples, temperature=temperature, top_p=top_p, protocol=protocol)

    @property
    def context(self) -> int:
        """Returns the most tokens that a prompt and its answer can take together."""
        tokens = max(map(len, self.prompts)) + self.max_tokens
        if self.correcting:
            tokens += self.correcting.template_tokens + self.correcting.review_tokens + self.max_tokens
        return tokens

    def describe(self) -> str:
        """Returns a line that states the set's own protocol."""
        shown = self.protocol | ({"self_correction": True} if self.correcting else {})  # Its prompts are long.
        stated = [f"{key}: {value}".replace("\n", "\\n") for key, value in shown.items()]
        return " | ".join([self.name, *stated])
