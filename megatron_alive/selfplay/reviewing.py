"""Which solutions are reviewed, how far those reviews count, what they earn, and what FCP's prompt keeps of them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from megatron_alive.base.seeds import derive_seed
from megatron_alive.base.tasks import gather_all, off_the_loop
from megatron_alive.config.schema import SelfPlayConfig
from megatron_alive.selfplay.episode import Attempt, Episode, Output, Task
from megatron_alive.selfplay.masking import Masked, Masker, mentions
from megatron_alive.selfplay.parsing import read_review, with_last_replaced
from megatron_alive.selfplay.reviewers import Reviewer
from megatron_alive.selfplay.rewards import reviewer_reward
from megatron_alive.selfplay.sampler import Place, Sampler


@dataclass(frozen=True)
class Gate:
    """What `selfplay.reviews` comes to in one step. The default is the paper's, which gates nothing."""

    trust: float | None = None  # None if every review counts in full
    reviews_all: bool = True  # even the solutions whose reviews will not count

    def weight(self, attempts: Sequence[Attempt], is_long: bool) -> float:
        """Returns how far a task's reviews count, from 0 to 1."""
        if self.trust is None:
            return 1.0
        return self.trust if can_help(attempts, is_long) else 0.0

    def chosen(self, attempts: Sequence[Attempt], is_long: bool) -> set[int]:
        """Returns the numbers of a task's solutions that are worth a review.

        A reviewer that is not trusted gets one right solution and one wrong one, on which it can earn trust.
        """
        if not can_help(attempts, is_long):
            return set()
        answered = [number for number, attempt in enumerate(attempts) if attempt.answer is not None]
        if self.trust:
            return set(answered)
        right = [number for number in answered if attempts[number].match]
        wrong = [number for number in answered if not attempts[number].match]
        return {*right[:1], *wrong[:1]} if wrong else set()


def can_help(attempts: Sequence[Attempt], is_long: bool) -> bool:
    """Tells whether some of a task's solutions match and others do not, or its target is too long for any to match."""
    matches = sum(attempt.match for attempt in attempts)
    return matches < len(attempts) and (matches > 0 or is_long)


def reviewed_text(fields: dict[str, str]) -> str:
    """Returns all the text that a review might quote a score from."""
    return "".join(f"{fields[name]}\n" for name in ("query", "target", "solution"))


def with_shuffled_reviews(attempts: Sequence[Attempt], place: Place) -> list[Attempt]:
    """Permutes the reviews among the solutions that have one."""
    reviewed = [attempt for attempt in attempts if attempt.review]
    others = iter(random.Random(derive_seed("reviews", place)).sample(reviewed, len(reviewed)))
    shuffled = []
    for own in attempts:
        other = next(others) if own.review else own
        shuffled.append(replace(own, review=other.review, critique=other.critique, score=other.score))
    return shuffled


def judged_reviews(task: Task) -> dict[int, Attempt]:
    """Returns, by their numbers, the solutions with a review of the policy's whose verdict exact match can judge.

    Where a solution can be good without a match, it cannot. A review that solutions share counts once.
    """
    firsts: dict[int, int] = {}
    for number, solution in enumerate(() if task.needs_no_match else task.solutions):
        if (review := solution.attempt.review) and review.author == "policy":
            firsts.setdefault(id(review), number)
    return {number: task.solutions[number].attempt for number in firsts.values()}


def with_review_advantages(episodes: Sequence[Episode]) -> list[Episode]:
    """The reviews of all right solutions are one group, and those of all wrong ones another.

    No deviation divides them, so that the gradient fades as the reviewer gets it right.
    """
    earned: dict[bool, list[float]] = {True: [], False: []}
    for task in (task for episode in episodes for task in episode.tasks):
        for attempt in judged_reviews(task).values():
            earned[attempt.match].append(reviewer_reward(attempt.match, attempt.score))
    baselines = {match: fmean(rewards) for match, rewards in earned.items() if rewards}

    def with_own(task: Task) -> Task:
        solutions = list(task.solutions)
        for number, attempt in judged_reviews(task).items():
            advantage = reviewer_reward(attempt.match, attempt.score) - baselines[attempt.match]
            solutions[number] = replace(solutions[number], review_advantage=advantage)
        return replace(task, solutions=tuple(solutions))

    return [replace(episode, tasks=tuple(map(with_own, episode.tasks))) for episode in episodes]


@dataclass(frozen=True)
class TaskReviews:
    """Reviews the solutions of one task."""

    config: SelfPlayConfig
    policy: Sampler
    reviewer: Reviewer
    masked: Masked
    keeps_case: bool
    place: Place

    async def of(self, attempt: Attempt, number: int) -> Attempt:
        """Returns the task's solution of that number with its review."""
        fields = {"solution": attempt.output.text, "answer": attempt.answer or "", "target": self.masked.target}
        fields = self.masked.fields | fields
        prompt = await self.policy.prompt("reviewer", fields)
        if prompt is None:
            return replace(attempt, overlong=True)
        written = await self.reviewer(prompt, fields, (*self.place, number))
        if written is None:
            return attempt
        pattern, text = self.policy.prompts.config.reviewer.pattern, written.without_thinking
        review = read_review(pattern, text, reviewed_text(fields), written.cut_off)
        return replace(attempt, review=written, critique=review.critique, score=review.score)

    async def of_chosen(self, attempts: Sequence[Attempt], chosen: set[int]) -> list[Attempt]:
        """Returns the attempts, of which those with these numbers have reviews. Solutions of one text share one."""
        firsts: dict[str, int] = {}
        for number in sorted(chosen):
            firsts.setdefault(attempts[number].output.text, number)
        reviewed = dict(zip(firsts, await gather_all(self.of(attempts[n], n) for n in firsts.values()), strict=True))
        return [
            replace(reviewed[own.output.text], output=own.output) if number in chosen else own
            for number, own in enumerate(attempts)
        ]

    async def of_a_corrected_one(self, attempts: Sequence[Attempt]) -> Attempt | None:
        """Reviews a wrong solution with the target in place of its answer, to check the reviewer where none matches."""
        for attempt in attempts:
            if attempt.answer is not None:
                pattern = self.policy.prompts.config.solver.pattern
                text = with_last_replaced(pattern, attempt.output.text, self.masked.target)
                corrected = Attempt(Output("program", text, text), self.masked.target, match=True)
                return await self.of(corrected, len(attempts))
        return None

    async def with_fcp_prompt(self, attempt: Attempt) -> Attempt:
        """Gives a reviewed solution its prompt for FCP, unless it is not one to imitate: unfinished, or unanswered."""
        if attempt.score is None or attempt.answer is None or attempt.output.cut_off:
            return attempt
        return await off_the_loop(self._with_fcp_prompt, attempt, attempt.answer)

    def _with_fcp_prompt(self, attempt: Attempt, answer: str) -> Attempt:
        critique = attempt.critique
        if self.config.hide_target_from_fcp:
            masker = Masker(critique, self.masked.mask, max_share=1, case_sensitive=self.keeps_case)
            critique = masker.without(self.masked.target, answer)
        prompt = self.policy.build_prompt("fcp", self.masked.fields | {"critique": critique})
        reveals_target = mentions(critique, self.masked.target, self.keeps_case)
        return replace(attempt, fcp_prompt_ids=prompt, overlong=prompt is None, reveals_target=reveals_target)
