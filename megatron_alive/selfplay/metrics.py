"""The numbers that describe a step's self-play."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from megatron_alive.corpus.document import Document, last_mention
from megatron_alive.objective.samples import Metrics
from megatron_alive.selfplay.episode import Attempt, Episode, Output, Problem, Retry, Task
from megatron_alive.selfplay.masking import Invalid, Masked
from megatron_alive.selfplay.rewards import reviewer_reward
from megatron_alive.text.matching import exact_match


def selfplay_metrics(episodes: Sequence[Episode], is_warmup: bool = False) -> Metrics:
    """Returns a step's metrics. One that has nothing to average over is None."""
    tasks = [task for episode in episodes for task in episode.tasks]
    solutions = [solution for task in tasks for solution in task.solutions]
    attempts = [solution.attempt for solution in solutions]
    problems = [task.masked for task in tasks if isinstance(task.masked, Problem)]
    voters = [voter for problem in problems for voter in problem.voters]
    corrected = [task.corrected for task in tasks if task.corrected]
    concordances = [concordance for task in tasks if (concordance := task.concordance) is not None]
    reviews = {id(own.review): own.review for own in attempts + corrected if own.review}  # Solutions may share one.
    by_role = {
        "constructor": [task.output for task in tasks],
        "solver": [attempt.output for attempt in attempts] + voters,
        "reviewer": list(reviews.values()),
    }
    retries = [solution.retry for solution in solutions if solution.retry]
    again = [retry.attempt.output for retry in retries] + [own.control.attempt.output for own in retries if own.control]
    judged = [solution.attempt for solution in solutions if solution.review_advantage is not None]
    outputs = [output for group in by_role.values() for output in group] + again
    # A record's question or a program's span has no limit to reach.
    written = [task.output for task in tasks if task.output.author not in ("data", "program")]
    limited = by_role | {"constructor": written}
    sampled = [output for output in outputs if output.logprobs is not None]
    return {
        "reward/constructor": _mean(task.reward for task in tasks),
        "reward/solver": _mean(solution.reward for solution in solutions),
        **({"reward/reviewer": _mean(reviewer_reward(own.match, own.score) for own in judged)} if judged else {}),
        **_part_means("constructor", [task.parts for task in tasks]),
        **_part_means("solver", [solution.parts for solution in solutions]),
        "accuracy": _mean(attempt.match for attempt in attempts),
        "review_score": _mean(attempt.score for attempt in attempts if attempt.score is not None),
        "review_margin": _review_margin(attempts),
        "reviewer/checked": 0 if is_warmup else len(concordances),  # A teacher says nothing of the later reviewer.
        "reviewer/concordance": _mean(concordances),
        **_retry_metrics(retries, tasks),
        "rate/reviewed": _mean(attempt.review is not None for attempt in attempts),
        "review_score/wrong": _mean(own.score for own in attempts if own.score is not None and not own.match),
        "rate/revealing": _mean(own.reveals_target for own in attempts if own.fcp_prompt_ids is not None),
        "advantage/unsolved": _unsolved_advantage(tasks),
        **({"agreement": _mean(problem.agreement for problem in problems)} if problems else {}),
        "entropy": _entropy(by_role["constructor"] + by_role["solver"]),
        "rate/invalid": _mean(isinstance(task.masked, Invalid) for task in tasks),
        **{f"rate/invalid/{reason}": _mean(task.masked is reason for task in tasks) for reason in Invalid},
        "rate/usable": _mean(task.is_usable for task in tasks),
        "rate/unsolved": _mean(not task.is_solved for task in tasks if task.solutions),
        "rate/duplicate": _duplicate_rate(episodes),
        "rate/cut_off": _mean(output.cut_off for group in limited.values() for output in group),
        **{f"rate/cut_off/{role}": _mean(output.cut_off for output in group) for role, group in limited.items()},
        "rate/unanswered": _mean(attempt.answer is None for attempt in attempts),
        "rate/unreadable": _mean(attempt.score is None for attempt in attempts if attempt.review),
        "rate/overlong": _mean(attempt.overlong for attempt in attempts),
        "rate/final_answer": _final_answer_rate(episodes),
        **{f"length/{role}": _mean(len(own.ids) for own in group if len(own.ids)) for role, group in by_role.items()},
        "length/query": _mean(len(own.prompt_ids) for own in by_role["solver"] if len(own.prompt_ids)),
        **{f"tokens/longest/{role}": max((len(o.ids) for o in group), default=0) for role, group in by_role.items()},
        "tokens/prompt": sum(len(output.prompt_ids) for output in sampled),
        "tokens/generated": sum(len(output.ids) for output in sampled),
    }


def _retry_metrics(retries: Sequence[Retry], tasks: Sequence[Task]) -> Metrics:
    if not retries:
        return {}
    # The task's other solutions show what a new sample without the critique would have got.
    chances = [
        sum(own.attempt.match for own in task.solutions) / max(1, len(task.solutions) - 1)
        for task in tasks
        for solution in task.solutions
        if solution.retry
    ]
    metrics: Metrics = {
        "retry/count": len(retries),
        "retry/accuracy": _mean(retry.attempt.match for retry in retries),
        "retry/without_critique": _mean(chances),
        "retry/citing": _mean(retry.cites_review for retry in retries),
    }
    if controls := [retry.control for retry in retries if retry.control]:
        metrics["retry/control_accuracy"] = _mean(control.attempt.match for control in controls)
        metrics["retry/leaked"] = _mean(control.is_leaked for control in controls)
    return metrics


def _review_margin(attempts: Sequence[Attempt]) -> float | None:
    """Returns the mean score of right answers, less that of wrong ones."""
    right = [attempt.score for attempt in attempts if attempt.score is not None and attempt.match]
    wrong = [attempt.score for attempt in attempts if attempt.score is not None and not attempt.match]
    return fmean(right) - fmean(wrong) if right and wrong else None


def _unsolved_advantage(tasks: Sequence[Task]) -> float | None:
    """Returns the fraction of the solver's absolute advantages that lies in groups in which nothing matched."""
    total = unsolved = 0.0
    for task in tasks:
        own = sum(abs(solution.advantage) for solution in task.solutions)
        total += own
        if not task.is_solved:
            unsolved += own
    return unsolved / total if total else None


def _entropy(outputs: Sequence[Output]) -> float | None:
    """Estimates the entropy, in nats a token, as the mean negative log-probability of the sampled tokens.

    It comes from the sampler because the trainer skips groups of equal outputs, just where entropy has collapsed.
    """
    sequences = [output.logprobs for output in outputs if output.logprobs is not None]
    tokens = sum(len(logprobs) for logprobs in sequences)
    if not tokens:
        return None
    return -sum(float(logprobs.sum()) for logprobs in sequences) / tokens


def _part_means(role: str, rewards: Sequence[dict[str, float]]) -> Metrics:
    """A reward that lacks a part counts as 0 for it, so that the means add up as the parts do."""
    names = sorted({name for parts in rewards for name in parts})
    return {f"reward/{role}/{name}": _mean(parts.get(name, 0) for parts in rewards) for name in names}


def _valid_tasks(episode: Episode) -> list[Masked]:
    """Returns them as they were constructed, before any repeat was replaced."""
    return [task.masked for task in map(episode.as_constructed, episode.tasks) if isinstance(task.masked, Masked)]


def _duplicate_rate(episodes: Sequence[Episode]) -> float | None:
    """Returns the fraction of valid tasks that repeat an earlier one of their document."""
    repeats = []
    for episode in episodes:
        seen = set()
        for masked in _valid_tasks(episode):
            repeats.append(masked.query in seen)
            seen.add(masked.query)
    return _mean(repeats)


def _final_answer_rate(episodes: Sequence[Episode]) -> float | None:
    """Returns the fraction of valid tasks that hide the final answer, among documents that have one."""
    with_answers = [episode for episode in episodes if episode.document.answer]
    return _mean(_hides_answer(episode.document, task) for episode in with_answers for task in _valid_tasks(episode))


def _hides_answer(document: Document, masked: Masked) -> bool:
    """Tells whether the target is the final answer, or a mask covers some of that answer's last mention."""
    start, end = last_mention(document.answer, document.text) or (0, 0)
    covered = any(first < end and start < last for first, last in masked.places)
    return covered or exact_match(masked.target, document.answer)


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None
