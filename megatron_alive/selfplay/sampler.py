"""One model on its servers, in any role."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from copy import copy

import numpy as np

from megatron_alive.base.seeds import derive_seed
from megatron_alive.base.tasks import off_the_loop
from megatron_alive.objective.samples import Ids
from megatron_alive.rollout.request import Affinity, Completion, Request
from megatron_alive.selfplay.episode import Output
from megatron_alive.selfplay.prompts import Prompts
from megatron_alive.text.thinking import strip_thinking

Generate = Callable[[Request], Awaitable[Completion]]
# A place names one output, and so seeds it: the run's seed, the step, the document, the task and the solution.
# Seeds hash its repr, so it must stay a plain tuple.
Place = tuple[int, ...]
DOCUMENT, TASK = 2, 3  # their indices in a place


def request_seed(*names: object) -> int:
    """Returns the sampling seed of the output with these names. It has 56 bits, so it fits a signed 64-bit integer."""
    return derive_seed(*names) >> 8


class Sampler:
    """Samples one step's outputs. It tokenises off the event loop."""

    def __init__(
        self,
        prompts: Prompts,
        context: int,
        temperature: float,
        generate: Generate,
        wants_routes: bool = False,
        top_p: float = 1.0,
        trains_reviews: bool = False,
    ) -> None:
        self.prompts = prompts
        self._context = context
        self._temperature = temperature
        self._top_p = top_p
        self._generate = generate
        self._wants_routes = wants_routes
        self._trains_reviews = trains_reviews
        self._affinities: dict[Place, Affinity] = defaultdict(Affinity)

    def for_programs(self) -> "Sampler":
        """Returns the same model with the prompts of a coding task."""
        sampler = copy(self)
        sampler.prompts = self.prompts.for_programs
        return sampler

    async def prompt(self, role: str, fields: dict[str, str]) -> Ids | None:
        return await off_the_loop(self.build_prompt, role, fields)

    def build_prompt(self, role: str, fields: dict[str, str]) -> Ids | None:
        """Returns the role's prompt, or None if that leaves no room in the context for the response.

        This can happen because text can take more tokens in a prompt than were sampled to write it.
        """
        ids = self.prompts.build(role, **fields)
        fits = len(ids) + self.prompts.config.responder(role).max_tokens <= self._context
        return ids if fits else None

    async def sample(self, role: str, prompt: Ids, place: Place) -> Output:
        settings, tokenizer = self.prompts.config.responder(role), self.prompts.tokenizer
        # A document's constructions share a prompt. A task's solutions and reviews share its query.
        sharing_a_prefix = place[:TASK] if role == "constructor" else place[: TASK + 1]
        is_trained = role != "reviewer" or self._trains_reviews
        request = Request(
            prompt_ids=prompt,
            max_tokens=settings.max_tokens,
            temperature=self._temperature,
            top_p=self._top_p,
            seed=request_seed(role, place),
            stop_ids=tokenizer.stop_ids,
            stop_texts=() if self.prompts.chat else settings.stop,
            affinity=self._affinities[sharing_a_prefix],
            wants_logprobs=is_trained,  # They are most of a reply's bytes.
            wants_routes=self._wants_routes and is_trained,
        )
        return await off_the_loop(self._read_output, role, request, await self._generate(request))

    def _read_output(self, role: str, request: Request, whole: Completion) -> Output:
        completion = whole.stopped_at(request.stop_texts, self.prompts.tokenizer.decode)
        written = self.prompts.read(role, completion.ids.tolist())
        return Output(
            author="policy",
            text=written.text,
            without_thinking=written.without_thinking,
            cut_off=completion.cut_off,
            prompt_ids=request.prompt_ids,
            ids=completion.ids,
            logprobs=completion.logprobs,
            versions=completion.versions,
            routes=completion.routes,
        )


def as_response(prompts: Prompts, role: str, prompt: Ids, author: str, text: str, cut_off: bool = False) -> Output:
    """Returns another author's text with the ids in which the policy would write it.

    Text that was cut off, or is past the role's limit, gets no ids, and so is not trained on.
    """
    without_thinking = strip_thinking(text).strip()
    ids = prompts.response_ids(role, without_thinking)
    if cut_off or len(ids) > prompts.config.responder(role).max_tokens:
        return Output(author, text, without_thinking, cut_off)
    return Output(author, text, without_thinking, cut_off, prompt, np.array(ids, np.int32))
