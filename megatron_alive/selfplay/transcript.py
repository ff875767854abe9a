"""Writes out episodes for someone who is tuning prompts: the prompts, then what each role wrote, then the rates."""

from collections import Counter
from collections.abc import Iterator, Sequence

from megatron_alive.objective.samples import Ids, Metrics
from megatron_alive.selfplay.episode import Episode, Output, Problem, Solution, Task
from megatron_alive.selfplay.example import WHY_INVALID, labelled, quoted
from megatron_alive.selfplay.masking import Invalid
from megatron_alive.selfplay.prompts import Prompts
from megatron_alive.text.templates import FIELDS

OUTPUT_LINES = 6  # of an output that was read without trouble
QUERY_CHARACTERS = 150  # on each side of the first mask
RATES = {
    "rate/invalid": "tasks that are invalid",
    "rate/duplicate": "valid tasks that repeat another",
    "rate/unsolved": "valid tasks that nothing solved",
    "rate/usable": "tasks that are usable: solved sometimes, but not always",
    "accuracy": "solutions that match",
    "rate/unanswered": "solutions without an answer",
    "rate/unreadable": "reviews without a readable score",
    "rate/revealing": "critiques that give FCP the target",
    "retry/accuracy": "second attempts that match",
    "retry/without_critique": "other solutions of their tasks that match",
    "retry/control_accuracy": "second attempts that match with another task's critique",
    "retry/leaked": "second attempts that then give that task's target",
    "retry/citing": "second attempts that cite the review",
    "advantage/unsolved": "of the solver's advantage is from tasks that nothing solved",
    "rate/cut_off": "outputs that were cut off",
}


def prompt_lines(episodes: Sequence[Episode], prompts: Prompts, roles: Sequence[str]) -> Iterator[str]:
    """Yields each role's first prompt, as the model got it. One that was never used has its fields unfilled."""
    used = _first_prompts(episodes)
    for role in roles:
        if role in used:
            ids, title = used[role], f"{len(used[role]):,} tokens"
        else:
            required, optional = FIELDS[role]
            ids, title = prompts.build(role, **{name: f"{{{name}}}" for name in required + optional}), "not used"
        text = prompts.tokenizer.decode(ids.tolist())
        yield f"\n=== The {'FCP' if role == 'fcp' else role} prompt ({title})"
        yield quoted(text, indent=0, end_characters=len(text))


def _first_prompts(episodes: Sequence[Episode]) -> dict[str, Ids]:
    found: dict[str, Ids] = {}
    for task in (task for episode in episodes for task in episode.tasks):
        candidates: list[tuple[str, Ids | None]] = [("constructor", task.output.prompt_ids)]
        for attempt in (solution.attempt for solution in task.solutions):
            candidates += [("solver", attempt.output.prompt_ids), ("fcp", attempt.fcp_prompt_ids)]
            candidates.append(("reviewer", attempt.review.prompt_ids if attempt.review else None))
        for role, ids in candidates:
            if ids is not None and len(ids):
                found.setdefault(role, ids)
    return found


def episode_lines(episodes: Sequence[Episode]) -> Iterator[str]:
    for number, episode in enumerate(episodes, start=1):
        yield f"\n=== Document {number} of {len(episodes)}"
        yield quoted(episode.document.text, indent=0)
        for task_number, task in enumerate(episode.tasks, start=1):
            yield from _task_lines(task_number, task)


def _task_lines(number: int, task: Task) -> Iterator[str]:
    masked, reward = task.masked, _reward(task.reward, task.parts)
    if isinstance(masked, Invalid):
        yield f"\nTask {number}: invalid ({masked}: {WHY_INVALID[masked]}), {reward}"
        yield from _own_words("constructor", task.output, indent=2)
        return
    outcome = "of the votes agree" if isinstance(masked, Problem) else "solved"
    yield f"\nTask {number}: {task.accuracy:.0%} {outcome}, {reward}"
    if task.repeats is not None:
        yield f"  It repeats task {task.repeats + 1} and shares its reward. Any unused span is played in its place."
    yield labelled("Target", masked.target)
    yield labelled("Query", _around(masked.mask, masked.query))
    # Solutions that read the same are shown once.
    for text, times in Counter("\n".join(_solution_lines(solution)) for solution in task.solutions).items():
        yield f"  {f'{times} solutions' if times > 1 else 'Solution'}: {text}"


def _solution_lines(solution: Solution) -> Iterator[str]:
    attempt = solution.attempt
    facts = (
        ["no answer"]
        if attempt.answer is None
        else [f"{attempt.answer!r:.80}", "match" if attempt.match else "no match"]
    )
    if attempt.review:
        facts.append("score unreadable" if attempt.score is None else f"score {attempt.score:g}")
    yield ", ".join([*facts, _reward(solution.reward, solution.parts)])
    if attempt.answer is None:
        yield from _own_words("solver", attempt.output, indent=4)
    else:
        yield labelled("Text", attempt.output.text, OUTPUT_LINES, indent=4)
    if attempt.review and attempt.score is None:
        yield from _own_words("reviewer", attempt.review, indent=4)
    elif attempt.review:
        yield labelled("Critique", attempt.critique, OUTPUT_LINES, indent=4)
    if retry := solution.retry:
        yield labelled("Again", retry.attempt.output.text, OUTPUT_LINES, indent=4)
        verdict = "matches" if retry.attempt.match else "does not match"
        yield f"    That {verdict}{', and cites the review' if retry.cites_review else ''}."


def _own_words(role: str, output: Output, indent: int) -> Iterator[str]:
    yield f"{' ' * indent}The {role} wrote{', until it was cut off' if output.cut_off else ''}:"
    yield quoted(output.text, indent)


def _reward(reward: float, parts: dict[str, float]) -> str:
    named = ", ".join(f"{name} {value:.3g}" for name, value in parts.items())
    return f"reward {reward:.3g} ({named})" if parts else f"reward {reward:.3g}"


def _around(mask: str, query: str) -> str:
    before, _, after = query.partition(mask)
    if len(before) > QUERY_CHARACTERS:
        before = "…" + before[-QUERY_CHARACTERS:]
    if len(after) > QUERY_CHARACTERS:
        after = after[:QUERY_CHARACTERS] + "…"
    return before + mask + after if mask in query else query


def rate_lines(metrics: Metrics) -> Iterator[str]:
    measured = {key: value for key, value in metrics.items() if value is not None}
    yield "\n=== Rates"
    for key, value in measured.items():
        if key.startswith(("reward/", "length/", "review_", "reviewer/concordance")):
            yield f"{key:<28}{value:>8.2f}"
    for key, meaning in RATES.items():
        if key in measured:
            yield f"{key:<28}{measured[key]:>8.0%}  {meaning}"
