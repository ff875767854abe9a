"""Tasks without a corpus, as in R-Zero: a model writes a problem, and the solver's commonest answer is its target."""

from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, replace

from megatron_alive.base.tasks import gather_all
from megatron_alive.corpus.document import Document
from megatron_alive.objective.samples import Ids
from megatron_alive.selfplay.constructors import Construction
from megatron_alive.selfplay.episode import Problem
from megatron_alive.selfplay.masking import Invalid, Masked, Masker
from megatron_alive.selfplay.matchers import Matcher
from megatron_alive.selfplay.parsing import read_last
from megatron_alive.selfplay.sampler import Place, Sampler
from megatron_alive.selfplay.solvers import Answered, Solver
from megatron_alive.text.templates import as_message


@dataclass(frozen=True)
class ProblemWriter:
    """A constructor. The documents that it is given are empty, and only group its tasks."""

    writer: Sampler
    author: str
    voter: Sampler
    votes: int
    kept_agreement: tuple[float, float]  # the lowest and the highest
    matches: Matcher

    def __call__(self, _document: Document, masker: Masker, places: list[Place]) -> list[Awaitable[Construction]]:
        return [self._construct(masker.mask, place) for place in places]

    async def _construct(self, mask: str, place: Place) -> Construction:
        own_prompt = await self.writer.prompt("constructor", {})
        assert own_prompt is not None  # It has no field, and so was measured before the run.
        output = replace(await self.writer.sample("constructor", own_prompt, place), author=self.author)
        text = read_last(self.writer.prompts.config.constructor.pattern, output.without_thinking)
        if text is None:
            return output, Invalid.NO_SPAN
        prompts = self.voter.prompts.config
        query = as_message(prompts.question, {"question": text, "mask": mask}, guarded=False)
        prompt = await self.voter.prompt("solver", Masked(query, "", mask).fields)
        if prompt is None:
            return output, Invalid.OVERLONG
        # Negative places, so that the votes have other seeds than the solutions that are trained on.
        voters = await gather_all(self.voter.sample("solver", prompt, (*place, -1 - n)) for n in range(self.votes))
        votes = tuple(read_last(prompts.solver.pattern, voter.without_thinking) for voter in voters)
        target, count = await majority(votes, self.matches)
        agreement = count / len(votes)
        lowest, highest = self.kept_agreement
        is_kept = count > 0 and lowest <= agreement <= highest
        return output, Problem(
            query, target, mask, text=text, voters=tuple(voters), votes=votes, agreement=agreement, is_kept=is_kept
        )


async def majority(answers: Sequence[str | None], matches: Matcher) -> tuple[str, int]:
    """Returns the first answer of the largest group that match it, and that group's size. The earliest wins a tie."""
    counts: dict[str, int] = {}
    for answer in filter(None, answers):
        for first in counts:
            if answer == first or await matches(answer, first):
                counts[first] += 1
                break
        else:
            counts[answer] = 1
    return max(counts.items(), key=lambda group: group[1], default=("", 0))


def of_kept_problems(solver: Solver) -> Solver:
    """Returns a solver that leaves the other problems without solutions."""

    def solve(document: Document, masked: Masked, prompt: Ids, places: list[Place]) -> list[Awaitable[Answered]]:
        assert isinstance(masked, Problem)
        return solver(document, masked, prompt, places) if masked.is_kept else []

    return solve
