"""What self-play on one document produces."""

from dataclasses import dataclass
from typing import Any

from megatron_alive.objective.samples import Ids, Logprobs, Sample, Term
from megatron_alive.selfplay.masking import Invalid, Masked


@dataclass(frozen=True)
class Output:
    prompt_ids: Ids
    ids: Ids
    logprobs: Logprobs
    text: str
    cut_off: bool


@dataclass(frozen=True)
class Attempt:
    """A solution and its review."""

    output: Output
    answer: str | None
    match: bool
    review: Output | None  # None if its prompt did not fit the context
    critique: str
    score: float | None
    fcp_prompt_ids: Ids | None  # None without a readable score, or if it did not fit the context


@dataclass(frozen=True)
class Solution:
    attempt: Attempt
    reward: float
    advantage: float


@dataclass(frozen=True)
class Task:
    output: Output
    masked: Masked | Invalid
    solutions: tuple[Solution, ...]
    reward: float


@dataclass(frozen=True)
class Episode:
    document: str
    tasks: tuple[Task, ...]
    advantages: tuple[float, ...]

    def samples(self, index: int) -> list[Sample]:
        """What is trained: always the ids that were sampled, never their text tokenised again."""

        def policy_sample(term: Term, output: Output, advantage: float) -> Sample:
            return Sample(index, term, output.prompt_ids, output.ids, advantage, output.logprobs)

        samples = []
        for task, advantage in zip(self.tasks, self.advantages, strict=True):
            samples.append(policy_sample("constructor", task.output, advantage))
            for solution in task.solutions:
                attempt = solution.attempt
                samples.append(policy_sample("solver", attempt.output, solution.advantage))
                if attempt.fcp_prompt_ids is not None:
                    samples.append(Sample(index, "fcp", attempt.fcp_prompt_ids, attempt.output.ids))
        return samples

    def record(self) -> dict[str, Any]:
        """The episode's line in the run's folder."""
        tasks = [
            {
                "text": task.output.text,
                "invalid": None if isinstance(task.masked, Masked) else task.masked.value,
                "query": task.masked.query if isinstance(task.masked, Masked) else None,
                "target": task.masked.target if isinstance(task.masked, Masked) else None,
                "reward": task.reward,
                "advantage": advantage,
                "solutions": [
                    {
                        "text": solution.attempt.output.text,
                        "answer": solution.attempt.answer,
                        "match": solution.attempt.match,
                        "critique": solution.attempt.critique,
                        "score": solution.attempt.score,
                        "reward": solution.reward,
                        "advantage": solution.advantage,
                    }
                    for solution in task.solutions
                ],
            }
            for task, advantage in zip(self.tasks, self.advantages, strict=True)
        ]
        return {"document": self.document, "tasks": tasks}
