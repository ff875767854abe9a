"""Second attempts: a wrong solution is tried again with its critique, and one that matches teaches the plain prompt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from megatron_alive.base.tasks import gather_all, off_the_loop
from megatron_alive.corpus.document import Document
from megatron_alive.selfplay.coding import Coding
from megatron_alive.selfplay.episode import Attempt, Control, Episode, Retry, Solution, Task
from megatron_alive.selfplay.masking import Invalid, Masked, Masker
from megatron_alive.selfplay.matchers import Matcher
from megatron_alive.selfplay.parsing import says_more
from megatron_alive.selfplay.sampler import Place, Sampler
from megatron_alive.selfplay.solvers import Solver

# These end the place of a solution's second attempt and of its control, so that each has a seed of its own.
SECOND, CONTROL = 1, 2


def to_retry(attempts: Sequence[Attempt], most: int) -> set[int]:
    """Returns the numbers of a task's first wrong solutions that have an answer. No two have the same text."""
    firsts: dict[str, int] = {}
    for number, attempt in enumerate(attempts):
        if attempt.answer is not None and not attempt.match and len(firsts) < most:
            firsts.setdefault(attempt.output.text, number)
    return set(firsts.values())


@dataclass(frozen=True)
class TaskRetries:
    """Makes the second attempts of one task."""

    policy: Sampler
    solver: Solver
    matches: Matcher
    document: Document
    masked: Masked
    keeps_case: bool
    place: Place

    async def of_chosen(self, solutions: Sequence[Solution], chosen: set[int]) -> tuple[Solution, ...]:
        """Returns the solutions, of which those with these numbers have a second attempt if they have a critique."""

        async def tried_again(number: int, solution: Solution) -> Solution:
            if number not in chosen or not solution.attempt.critique:
                return solution
            if retry := await self._retry(solution.attempt, number):
                return replace(solution, retry=retry)
            return replace(solution, attempt=replace(solution.attempt, overlong=True))

        return tuple(await gather_all(tried_again(*numbered) for numbered in enumerate(solutions)))

    async def with_controls(self, solutions: Sequence[Solution], critique: str, target: str) -> tuple[Solution, ...]:
        """Repeats each second attempt with the critique of another task, which has this target."""

        async def controlled(number: int, solution: Solution) -> Solution:
            if solution.retry and (other := await self._again(solution.attempt, critique, number, CONTROL)):
                control = Control(other, await self._is_leaked(target, solution.attempt, other))
                return replace(solution, retry=replace(solution.retry, control=control))
            return solution

        return tuple(await gather_all(controlled(*numbered) for numbered in enumerate(solutions)))

    async def _is_leaked(self, target: str, first: Attempt, control: Attempt) -> bool:
        """Tells whether the control gives another task's target, which is neither its own nor its first answer."""
        if isinstance(self.masked, Coding):  # Tests know no other target.
            return False
        if control.answer is None or control.match or await self.matches(first.answer or "", target):
            return False
        return await self.matches(control.answer, target)

    async def _retry(self, first: Attempt, number: int) -> Retry | None:
        masker = Masker(first.critique, self.masked.mask, max_share=1, case_sensitive=self.keeps_case)
        critique = await off_the_loop(masker.without, self.masked.target)
        second = await self._again(first, critique, number, SECOND)
        if second is None:
            return None
        citation = self.policy.prompts.config.citation
        return Retry(critique, second, cites_review=says_more(citation, second.output.text, than=self.masked.query))

    async def _again(self, first: Attempt, critique: str, number: int, purpose: int) -> Attempt | None:
        """Returns None if the prompt does not fit the context."""
        fields = {"solution": first.output.without_thinking.strip(), "critique": critique}
        prompt = await self.policy.prompt("retry_hint", self.masked.fields | fields)
        if prompt is None:
            return None
        (solving,) = self.solver(self.document, self.masked, prompt, [(*self.place, number, purpose)])
        output, answer = await solving
        return Attempt(output, answer, match=answer is not None and await self.matches(answer, self.masked.target))


async def with_controls(
    episodes: Sequence[Episode], places: Sequence[Place], retries: Callable[[Document, Masked, Place], TaskRetries]
) -> list[Episode]:
    """Gives the second attempts their controls, each task's with a critique that is of another target and document.

    A critique from its own document could quote this task's target, which is not hidden in the other tasks.
    """
    critiques = [
        [
            (solution.retry.critique, task.masked.target)
            for task in episode.tasks
            for solution in task.solutions
            if solution.retry and isinstance(task.masked, Masked)
        ]
        for episode in episodes
    ]

    async def of_task(index: int, number: int, task: Task) -> Task:
        if isinstance(task.masked, Invalid):
            return task
        of_other_documents = chain(*critiques[index + 1 :], *critiques[:index])
        others = [(critique, target) for critique, target in of_other_documents if target != task.masked.target]
        if not others:
            return task
        own = retries(episodes[index].document, task.masked, (*places[index], number))
        return replace(task, solutions=await own.with_controls(task.solutions, *others[number % len(others)]))

    async def of_episode(index: int) -> Episode:
        tasks = await gather_all(of_task(index, *numbered) for numbered in enumerate(episodes[index].tasks))
        return replace(episodes[index], tasks=tuple(tasks))

    return await gather_all(map(of_episode, range(len(episodes))))
