"""Construct, solve, review. No role waits for more than its own input, and each of them can be replaced."""

import asyncio
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field, replace

from megatron_alive.base.tasks import gather_all, off_the_loop
from megatron_alive.config.schema import ObjectiveConfig, SelfPlayConfig, Term
from megatron_alive.corpus.document import Document
from megatron_alive.selfplay import rewards
from megatron_alive.selfplay.coding import Coding
from megatron_alive.selfplay.constructors import Construction, Constructor
from megatron_alive.selfplay.episode import Attempt, Episode, Solution, Task
from megatron_alive.selfplay.masking import Invalid, Masked, Masker
from megatron_alive.selfplay.matchers import Matcher, built_in
from megatron_alive.selfplay.own_rewards import OwnRewards
from megatron_alive.selfplay.repeats import Repeats, with_repeat_penalty, with_shared_rewards
from megatron_alive.selfplay.retrying import TaskRetries, to_retry, with_controls
from megatron_alive.selfplay.reviewers import Reviewer
from megatron_alive.selfplay.reviewing import Gate, TaskReviews, with_review_advantages, with_shuffled_reviews
from megatron_alive.selfplay.sampler import Place, Sampler
from megatron_alive.selfplay.solvers import Answered, Solver


@dataclass(frozen=True)
class Roles:
    constructor: Constructor
    solver: Solver
    reviewer: Reviewer
    matcher: Matcher | None = None  # None is a built-in one
    own_rewards: OwnRewards = field(default_factory=OwnRewards)
    gives_hints: bool = False
    gate: Gate = field(default_factory=Gate)
    replaces_repeats: bool = False
    retries: int = 0  # the most second attempts in a task
    trains_reviewer: bool = False


class SelfPlay:
    def __init__(self, config: SelfPlayConfig, objective: ObjectiveConfig, policy: Sampler, roles: Roles) -> None:
        self._config = config
        self._objective = objective
        self._policy = policy
        self._roles = roles

    async def play(self, documents: Sequence[Document], seed: int, step: int, first: int = 0) -> list[Episode]:
        """Plays all the documents at once. `first` is the number, within the step, of the first of them."""
        places: list[Place] = [(seed, step, first + number) for number in range(len(documents))]
        episodes = await gather_all(map(self._episode, documents, places))
        if self._config.repeat_penalty:
            episodes = await off_the_loop(with_repeat_penalty, episodes, self._config.repeat_penalty)
        if self._config.retry_control:
            episodes = await with_controls(episodes, places, self._retries)
        if self._roles.trains_reviewer:
            episodes = await off_the_loop(with_review_advantages, episodes)
        weights = _term_weights(episodes, self._roles.gate.trust)
        episodes = [replace(episode, weights=weights) for episode in episodes]
        rule = self._objective.divide_by_deviation, self._objective.drop_unsolved
        return [await off_the_loop(episode.with_advantages, *rule) for episode in episodes]

    async def _episode(self, document: Document, place: Place) -> Episode:
        config = self._config
        keeps_case = config.keeps_case(document.is_code)
        masker = Masker(document.text, config.mask, config.max_masked_share, keeps_case, config.max_occurrences)
        places = [(*place, task) for task in range(config.tasks_per_document)]
        constructions = self._roles.constructor(document, masker, places)
        if self._roles.replaces_repeats:
            tasks = await self._varied_tasks(document, masker, constructions, place)
        else:
            pairs = zip(constructions, places, strict=False)  # A constructor may make fewer tasks than it has places.
            tasks = await gather_all(self._task(document, *pair) for pair in pairs)
        own_rewards = self._roles.own_rewards
        has_floor = self._roles.replaces_repeats and not own_rewards.has_constructor_reward
        return await own_rewards.applied_to(Episode(document, tuple(tasks), has_deviation_floor=has_floor))

    async def _varied_tasks(
        self, document: Document, masker: Masker, constructions: Sequence[Awaitable[Construction]], place: Place
    ) -> list[Task]:
        """Plays a random span in place of each repeated one. The constructions of one span share its reward."""
        repeats = Repeats(list(map(asyncio.ensure_future, constructions)), document, masker, self._config, place)
        numbers = range(len(constructions))
        tasks = await gather_all(self._task(document, repeats.replaced(number), (*place, number)) for number in numbers)
        return with_shared_rewards([replace(tasks[n], repeats=await repeats.original_of(n)) for n in numbers])

    async def _task(self, document: Document, construction: Awaitable[Construction], place: Place) -> Task:
        config, gate = self._config, self._roles.gate
        output, masked = await construction
        if isinstance(masked, Invalid):
            return Task(output, masked, solutions=(), reward=0.0)
        policy = self._policy_for(masked)
        prompt = await policy.prompt(*policy.prompts.solving(masked.fields, config.feedback))
        if prompt is None:
            return Task(output, Invalid.OVERLONG, solutions=(), reward=0.0)
        places = [(*place, solution) for solution in range(config.solutions_per_task)]
        answers = self._roles.solver(document, masked, prompt, places)

        keeps_case = config.keeps_case(document.is_code)
        reviews = TaskReviews(config, policy, self._roles.reviewer, masked, keeps_case, place)
        matches = self._matcher(document, masked)
        is_long = False  # A program can match, however long the record's own is.
        if not isinstance(masked, Coding):
            is_long = len(policy.prompts.tokenizer.encode(masked.target)) >= config.long_target_tokens
        attempts = await gather_all(self._attempt(own, matches, reviews, number) for number, own in enumerate(answers))
        retried = to_retry(attempts, self._roles.retries)
        if not gate.reviews_all:
            attempts = await reviews.of_chosen(attempts, gate.chosen(attempts, is_long) | retried)
        corrected = None
        if gate.trust is not None and is_long and not any(attempt.match for attempt in attempts):
            corrected = await reviews.of_a_corrected_one(attempts)
        if config.shuffle_reviews:
            attempts = with_shuffled_reviews(attempts, place)
        if review_weight := gate.weight(attempts, is_long):
            attempts = await gather_all(map(reviews.with_fcp_prompt, attempts))

        score_weight = review_weight * (config.score_weight_long if is_long else config.score_weight_short)
        soft = rewards.soft_rewards([a.answer is not None for a in attempts], [a.score for a in attempts])
        earned = [rewards.solver_reward(a.match, v, score_weight) for a, v in zip(attempts, soft, strict=True)]
        solutions = tuple(map(Solution, attempts, earned))
        if self._roles.gives_hints:
            solutions = await _with_hints(solutions, masked, policy)
        if retried:
            solutions = await self._retries(document, masked, place).of_chosen(solutions, retried)
        task = Task(
            output,
            masked,
            solutions,
            reward=0.0,
            corrected=corrected,
            needs_no_match=is_long or self._roles.own_rewards.has_solver_reward,
            has_deviation_floor=gate.trust is not None and not self._roles.own_rewards.has_solver_reward,
        )
        return replace(task, reward=rewards.constructor_reward(task.accuracy))

    async def _attempt(
        self, solution: Awaitable[Answered], matches: Matcher, reviews: TaskReviews, number: int
    ) -> Attempt:
        """Where every solution is reviewed, a review need not wait for the task's other solutions."""
        output, answer = await solution
        match = answer is not None and await matches(answer, reviews.masked.target)
        attempt = Attempt(output, answer, match)
        return await reviews.of(attempt, number) if self._roles.gate.reviews_all else attempt

    def _policy_for(self, masked: Masked) -> Sampler:
        return self._policy.for_programs() if isinstance(masked, Coding) else self._policy

    def _matcher(self, document: Document, masked: Masked) -> Matcher:
        if isinstance(masked, Coding):
            return masked.is_passed_by
        keeps_case = self._config.keeps_case(document.is_code)
        return self._roles.matcher or built_in(self._config.matcher, keeps_case, document.is_maths, masked.query)

    def _retries(self, document: Document, masked: Masked, place: Place) -> TaskRetries:
        policy, matches = self._policy_for(masked), self._matcher(document, masked)
        keeps_case = self._config.keeps_case(document.is_code)
        return TaskRetries(policy, self._roles.solver, matches, document, masked, keeps_case, place)


async def _with_hints(solutions: Sequence[Solution], masked: Masked, policy: Sampler) -> tuple[Solution, ...]:
    """Gives each solution a prompt for the slow copy, with another solution that matches, or else its own critique."""
    hinted = []
    for solution in solutions:
        right = next((other for other in solutions if other.attempt.match and other is not solution), None)
        prompt = None
        if right:
            shown = right.attempt.output.without_thinking.strip()
            prompt = await policy.prompt("solution_hint", masked.fields | {"solution": shown})
        elif solution.attempt.critique:
            prompt = await policy.prompt("critique_hint", masked.fields | {"critique": solution.attempt.critique})
        hinted.append(replace(solution, hinted_prompt_ids=prompt))
    return tuple(hinted)


def _term_weights(episodes: Sequence[Episode], trust: float | None) -> dict[Term, float]:
    """A term to which only some solutions give a sample still divides by all of them, as Eq. 12 does."""
    solutions = [solution for episode in episodes for task in episode.tasks for solution in task.solutions]
    count = max(1, len(solutions))
    weights: dict[Term, float] = {
        "retry": sum(solution.retry is not None for solution in solutions) / count,
        "reviewer": sum(solution.review_advantage is not None for solution in solutions) / count,
    }
    if trust:
        weights["fcp"] = trust * (sum(solution.attempt.fcp_prompt_ids is not None for solution in solutions) / count)
    return weights
