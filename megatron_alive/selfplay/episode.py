"""What self-play on one document produces."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from megatron_alive.config.schema import Term
from megatron_alive.corpus.document import Document
from megatron_alive.objective.advantages import advantages
from megatron_alive.objective.samples import Ids, Logprobs, Routes, Sample
from megatron_alive.selfplay.masking import Invalid, Masked
from megatron_alive.selfplay.trust import concordance


@dataclass(frozen=True)
class Output:
    """What one role wrote."""

    author: str  # policy, frozen, decoupled, teacher, external, program or data
    text: str
    without_thinking: str
    cut_off: bool = False
    # These two are empty if the output cannot be trained on.
    prompt_ids: Ids = field(default_factory=lambda: np.zeros(0, np.int32))
    ids: Ids = field(default_factory=lambda: np.zeros(0, np.int32))
    logprobs: Logprobs | None = None  # None unless it was sampled, and empty for a review that is not trained on
    versions: Ids | None = None  # for each token, the step whose weights sampled it
    routes: Routes | None = None  # the experts that the sampler chose, if the trainer is to use them


@dataclass(frozen=True, kw_only=True)
class Problem(Masked):
    """A task that a model wrote without a document. Its target is the commonest answer, or empty if there was none."""

    text: str
    voters: tuple[Output, ...]
    votes: tuple[str | None, ...]  # their answers
    agreement: float  # the target's fraction of them
    is_kept: bool  # for the solver to train on, since its target is not doubtful and it is not too easy

    def accuracy(self, matches: Sequence[bool]) -> float:
        return self.agreement

    def is_usable(self, has_mixed_results: bool) -> bool:
        return self.is_kept

    def record(self) -> dict[str, Any]:
        return super().record() | {"votes": self.votes, "agreement": self.agreement}


@dataclass(frozen=True)
class Attempt:
    """A solution and its review."""

    output: Output
    answer: str | None
    match: bool
    review: Output | None = None
    critique: str = ""
    score: float | None = None
    fcp_prompt_ids: Ids | None = None  # None unless FCP trains on it
    overlong: bool = False  # its prompt for a review, FCP or a second attempt did not fit the context
    reveals_target: bool = False  # in the critique, as FCP's prompt has it


@dataclass(frozen=True)
class Control:
    """A second attempt that was given the critique of another task."""

    attempt: Attempt
    is_leaked: bool  # Its answer is that task's target, of which only the critique could tell.


@dataclass(frozen=True)
class Retry:
    """The second attempt at a wrong solution."""

    critique: str  # as its prompt had it, without the target
    attempt: Attempt
    cites_review: bool  # which the plain prompt lacks
    advantage: float = 0.0
    control: Control | None = None

    @property
    def teaches(self) -> bool:
        return self.attempt.match and not (self.cites_review or self.attempt.output.cut_off)


@dataclass(frozen=True)
class Solution:
    """An attempt with its reward, and its advantage within its task's group."""

    attempt: Attempt
    reward: float
    advantage: float = 0.0
    parts: dict[str, float] = field(default_factory=dict)  # of a user's own reward, by their names
    hinted_prompt_ids: Ids | None = None  # what the slow copy is shown
    retry: Retry | None = None
    review_advantage: float | None = None  # None unless its review is trained on


@dataclass(frozen=True)
class Task:
    """A construction with its solutions and the constructor's reward. An invalid one has no solutions."""

    output: Output
    masked: Masked | Invalid
    solutions: tuple[Solution, ...]
    reward: float
    parts: dict[str, float] = field(default_factory=dict)  # of a user's own reward, by their names
    is_dropped: bool = False  # from the solver's term
    repeats: int | None = None  # the earlier task whose span `output` names again; `masked` is then a random one
    corrected: Attempt | None = None  # a wrong solution that was given the target, to check the reviewer
    needs_no_match: bool = False  # for its rewards to mean something: its target is long, or they are a user's own
    has_deviation_floor: bool = False

    @property
    def accuracy(self) -> float:
        if isinstance(self.masked, Invalid):
            return 0.0
        return self.masked.accuracy([solution.attempt.match for solution in self.solutions])

    @property
    def is_usable(self) -> bool:
        """Tells whether it is neither too hard nor too easy to learn from."""
        if isinstance(self.masked, Invalid):
            return False
        return self.masked.is_usable(0 < self.accuracy < 1 or (self.needs_no_match and self.has_spread))

    @property
    def is_solved(self) -> bool:
        return any(solution.attempt.match for solution in self.solutions)

    @property
    def has_spread(self) -> bool:
        """Tells whether the solutions' rewards differ, so that the group gives the solver a gradient."""
        return any(solution.advantage for solution in self.solutions)

    @property
    def concordance(self) -> float | None:
        """Returns how well the reviewer told its right solutions from its wrong ones, if it scored both kinds."""
        attempts = [solution.attempt for solution in self.solutions] + ([self.corrected] if self.corrected else [])
        scores = [(own.score, own.match) for own in attempts if own.score is not None and own.answer is not None]
        return concordance([v for v, match in scores if match], [v for v, match in scores if not match])

    def with_retry_advantages(self, divide_by_deviation: bool) -> "Task":
        """A second attempt that teaches gets the advantage that one more match would have among the first ones."""
        if not any(solution.retry for solution in self.solutions):
            return self
        *_, gain = advantages([*(float(own.attempt.match) for own in self.solutions), 1.0], divide_by_deviation)
        solutions = [
            replace(own, retry=replace(own.retry, advantage=gain)) if own.retry and own.retry.teaches else own
            for own in self.solutions
        ]
        return replace(self, solutions=tuple(solutions))


@dataclass(frozen=True)
class Episode:
    document: Document
    tasks: tuple[Task, ...]
    advantages: tuple[float, ...] = ()  # the constructor's, one for each task
    weights: Mapping[Term, float] = field(default_factory=dict)  # of its samples of these terms; others have 1
    has_deviation_floor: bool = False  # in the constructor's group

    def as_constructed(self, task: Task) -> Task:
        """Returns a task with the span that its constructor named, and that span's solutions."""
        if task.repeats is None:
            return task
        original = self.tasks[task.repeats]
        return replace(task, masked=original.masked, solutions=original.solutions)

    def with_advantages(self, divide_by_deviation: bool = True, drop_unsolved: bool = False) -> "Episode":
        """Returns the episode with the advantages that follow from its rewards, which must be final."""
        tasks = []
        for task in self.tasks:
            task = task.with_retry_advantages(divide_by_deviation)
            if drop_unsolved and not task.is_solved:
                task = replace(task, is_dropped=True)
            elif task.solutions:
                rewards = [solution.reward for solution in task.solutions]
                group = advantages(rewards, divide_by_deviation, task.has_deviation_floor)
                pairs = zip(task.solutions, group, strict=True)
                task = replace(task, solutions=tuple(replace(own, advantage=advantage) for own, advantage in pairs))
            tasks.append(task)
        group = advantages([task.reward for task in tasks], divide_by_deviation, self.has_deviation_floor)
        return replace(self, tasks=tuple(tasks), advantages=tuple(group))

    def samples(self, index: int, terms: Collection[str], filter_groups: bool = False) -> list[Sample]:
        """Returns the samples of these loss terms, for the document with this index in the step.

        They hold the ids that were sampled, never their text tokenised again. With `filter_groups`, a group of equal
        rewards is left out of its policy term, and so of that term's divisor.
        """
        samples = []

        def add(
            term: Term,
            output: Output,
            advantage: float | None = None,
            prompt: Ids | None = None,
            hinted: Ids | None = None,
        ) -> None:
            if term in terms and len(output.ids):
                is_likelihood = advantage is None and hinted is None
                logprobs = None if is_likelihood else output.logprobs
                routes = output.routes if prompt is None else None  # They hold only after the prompt that was sampled.
                prompt = output.prompt_ids if prompt is None else prompt
                versions, weight = _versions(output), self.weights.get(term, 1.0)
                sample = Sample(index, term, prompt, output.ids, advantage, logprobs, *versions, routes, hinted, weight)
                samples.append(sample)

        for task, advantage in zip(self.tasks, self.advantages, strict=True):
            if any(self.advantages) or not filter_groups:
                add("constructor", task.output, advantage)
            for solution in task.solutions:
                attempt = solution.attempt
                if not task.is_dropped and (task.has_spread or not filter_groups):
                    add("solver", attempt.output, solution.advantage)
                if solution.hinted_prompt_ids is not None:
                    add("sdpo", attempt.output, hinted=solution.hinted_prompt_ids)
                if attempt.fcp_prompt_ids is not None:
                    add("fcp", attempt.output, prompt=attempt.fcp_prompt_ids)
                if attempt.review and attempt.review.author == "teacher" and attempt.score is not None:
                    add("distill", attempt.review)
                if retry := solution.retry:
                    add("retry", retry.attempt.output, retry.advantage, prompt=attempt.output.prompt_ids)
                if attempt.review and solution.review_advantage is not None:
                    add("reviewer", attempt.review, solution.review_advantage)
                if attempt.match:
                    add("sft", attempt.output)
        return samples

    def record(self) -> dict[str, Any]:
        """Returns the episode's line in the run's folder. Its keys are a stored format."""
        tasks = [_task_record(task, advantage) for task, advantage in zip(self.tasks, self.advantages, strict=True)]
        return {"document": self.document.text, "tasks": tasks}


def _versions(output: Output) -> tuple[int | None, Ids | None]:
    """Returns the version of an output's first token, and those of all its tokens if they differ."""
    if output.versions is None:
        return None, None
    first, last = output.versions[0], output.versions[-1]
    return int(first), None if first == last else output.versions


def _task_record(task: Task, advantage: float) -> dict[str, Any]:
    return {
        "author": task.output.author,
        "text": task.output.text,
        **task.masked.record(),
        **({} if task.repeats is None else {"repeats": task.repeats}),
        "reward": task.reward,
        **({"parts": task.parts} if task.parts else {}),
        "advantage": advantage,
        "solutions": [_solution_record(solution) for solution in task.solutions],
    }


def _solution_record(solution: Solution) -> dict[str, Any]:
    attempt = solution.attempt
    return {
        "text": attempt.output.text,
        "answer": attempt.answer,
        "match": attempt.match,
        "reviewer": attempt.review.author if attempt.review else None,
        "critique": attempt.critique,
        "score": attempt.score,
        "reward": solution.reward,
        **({"parts": solution.parts} if solution.parts else {}),
        "advantage": solution.advantage,
        **({"retry": _retry_record(solution.retry)} if solution.retry else {}),
    }


def _retry_record(retry: Retry) -> dict[str, Any]:
    def written(attempt: Attempt) -> dict[str, Any]:
        return {"text": attempt.output.text, "answer": attempt.answer, "match": attempt.match}

    record = {"critique": retry.critique, **written(retry.attempt)}
    record |= {"cites_review": retry.cites_review, "advantage": retry.advantage}
    if retry.control:
        record["control"] = written(retry.control.attempt) | {"leaked": retry.control.is_leaked}
    return record
