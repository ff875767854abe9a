"""Construct, solve, review. No role waits for more than its own input, and each of them can be replaced."""

import random
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field, replace

from megatron_alive.base.seeds import derive_seed
from megatron_alive.base.tasks import gather_all, off_the_loop
from megatron_alive.config.schema import ObjectiveConfig, SelfPlayConfig
from megatron_alive.corpus.document import Document
from megatron_alive.selfplay import rewards
from megatron_alive.selfplay.constructors import Construction, Constructor
from megatron_alive.selfplay.episode import Attempt, Episode, Solution, Task
from megatron_alive.selfplay.hints import with_hints
from megatron_alive.selfplay.masking import Invalid, Masked, Masker, mentions
from megatron_alive.selfplay.matchers import Matcher
from megatron_alive.selfplay.own_rewards import OwnRewards
from megatron_alive.selfplay.parsing import Review, read_review
from megatron_alive.selfplay.repeats import with_repeat_penalty
from megatron_alive.selfplay.reviewers import Reviewer
from megatron_alive.selfplay.sampler import Place, Sampler
from megatron_alive.selfplay.solvers import Answered, Solver
from megatron_alive.text.matching import exact_match


@dataclass(frozen=True)
class Roles:
    constructor: Constructor
    solver: Solver
    reviewer: Reviewer
    matcher: Matcher | None = None  # None is exact match
    own_rewards: OwnRewards = field(default_factory=OwnRewards)
    gives_hints: bool = False


def reviewed_text(fields: dict[str, str]) -> str:
    """Returns all the text that a review might quote a score from."""
    return "".join(f"{fields[name]}\n" for name in ("query", "target", "solution"))


def _with_shuffled_reviews(attempts: Sequence[Attempt], place: Place) -> list[Attempt]:
    others = random.Random(derive_seed("reviews", place)).sample(attempts, len(attempts))
    pairs = zip(attempts, others, strict=True)
    return [replace(own, review=other.review, critique=other.critique, score=other.score) for own, other in pairs]


class SelfPlay:
    def __init__(self, config: SelfPlayConfig, objective: ObjectiveConfig, policy: Sampler, roles: Roles) -> None:
        self._config = config
        self._objective = objective
        self._policy = policy
        self._roles = roles

    async def play(self, documents: Sequence[Document], seed: int, step: int, first: int = 0) -> list[Episode]:
        """Plays all the documents at once. `first` is the number, within the step, of the first of them."""
        playing = [self._episode(document, (seed, step, number)) for number, document in enumerate(documents, first)]
        episodes = await gather_all(playing)
        if self._config.repeat_penalty:
            episodes = await off_the_loop(with_repeat_penalty, episodes, self._config.repeat_penalty)
        rule = self._objective.divide_by_deviation, self._objective.drop_unsolved
        return [await off_the_loop(episode.with_advantages, *rule) for episode in episodes]

    async def _episode(self, document: Document, place: Place) -> Episode:
        config = self._config
        keeps_case = config.keeps_case(document.is_code)
        masker = Masker(document.text, config.mask, config.max_masked_share, keeps_case, config.max_occurrences)
        places = [(*place, task) for task in range(config.tasks_per_document)]
        constructions = self._roles.constructor(document, masker, places)
        pairs = zip(constructions, places, strict=False)  # A constructor may make fewer tasks than it has places for.
        tasks = await gather_all(self._task(document, *pair) for pair in pairs)
        return await self._roles.own_rewards.applied_to(Episode(document, tuple(tasks)))

    async def _task(self, document: Document, construction: Awaitable[Construction], place: Place) -> Task:
        config = self._config
        output, masked = await construction
        if isinstance(masked, Invalid):
            return Task(output, masked, solutions=(), reward=0.0)
        prompt = await self._policy.prompt(*self._policy.prompts.solving(masked.fields, config.feedback))
        if prompt is None:
            return Task(output, Invalid.OVERLONG, solutions=(), reward=0.0)
        places = [(*place, solution) for solution in range(config.solutions_per_task)]
        answers = self._roles.solver(document, masked, prompt, places)
        pairs = zip(answers, places, strict=False)  # A solver may write fewer solutions than it has places for.
        attempts = await gather_all(self._attempt(document, masked, *pair) for pair in pairs)
        if config.shuffle_reviews:
            attempts = _with_shuffled_reviews(attempts, place)
        attempts = await gather_all(self._with_fcp_prompt(attempt, masked, document) for attempt in attempts)

        is_long = len(self._policy.prompts.tokenizer.encode(masked.target)) >= config.long_target_tokens
        score_weight = config.score_weight_long if is_long else config.score_weight_short
        soft = rewards.soft_rewards([a.answer is not None for a in attempts], [a.score for a in attempts])
        earned = [rewards.solver_reward(a.match, v, score_weight) for a, v in zip(attempts, soft, strict=True)]
        solutions = tuple(map(Solution, attempts, earned))
        if self._roles.gives_hints:
            solutions = await with_hints(solutions, masked, self._policy)
        task = Task(output, masked, solutions, reward=0.0)
        return replace(task, reward=rewards.constructor_reward(task.accuracy))

    async def _attempt(
        self, document: Document, masked: Masked, solution: Awaitable[Answered], place: Place
    ) -> Attempt:
        output, answer = await solution
        match = answer is not None and await self._matches(answer, masked.target, document)

        fields = masked.fields | {"solution": output.text, "answer": answer or "", "target": masked.target}
        prompt = await self._policy.prompt("reviewer", fields)
        written = None if prompt is None else await self._roles.reviewer(prompt, fields, place)
        review = Review(critique="", score=None)
        if written:
            pattern = self._policy.prompts.config.reviewer.pattern
            text = written.without_thinking
            review = await off_the_loop(read_review, pattern, text, reviewed_text(fields), written.cut_off)
        return Attempt(output, answer, match, written, review.critique, review.score, None, overlong=prompt is None)

    async def _with_fcp_prompt(self, attempt: Attempt, masked: Masked, document: Document) -> Attempt:
        if attempt.score is None:
            return attempt
        critique, keeps_case = attempt.critique, self._config.keeps_case(document.is_code)
        if self._config.hide_target_from_fcp:
            masker = Masker(critique, masked.mask, max_share=1, case_sensitive=keeps_case)
            critique = await off_the_loop(masker.without, masked.target)
        prompt = await self._policy.prompt("fcp", masked.fields | {"critique": critique})
        reveals_target = mentions(critique, masked.target, keeps_case)
        return replace(attempt, fcp_prompt_ids=prompt, overlong=prompt is None, reveals_target=reveals_target)

    async def _matches(self, answer: str, target: str, document: Document) -> bool:
        if self._roles.matcher:
            return await self._roles.matcher(answer, target)
        return exact_match(answer, target, self._config.keeps_case(document.is_code))
