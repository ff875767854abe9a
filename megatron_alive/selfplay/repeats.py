"""The penalty for a task that is like others."""

from collections.abc import Sequence
from dataclasses import replace

from megatron_alive.selfplay.episode import Episode, Problem, Task
from megatron_alive.selfplay.masking import Masked
from megatron_alive.text.likeness import cluster_sizes


def with_repeat_penalty(episodes: Sequence[Episode], weight: float) -> list[Episode]:
    """Lowers each task's reward by the fraction of tasks that are like it, itself included.

    A span is like the same span among its document's tasks. A problem is like those in its cluster, among all tasks.
    """
    tasks = [task for episode in episodes for task in episode.tasks]
    problems = [task.masked.text for task in tasks if isinstance(task.masked, Problem)]
    sizes = iter(cluster_sizes(problems))

    def fraction(task: Task, episode: Episode) -> float:
        if isinstance(task.masked, Problem):
            return next(sizes) / len(tasks)
        if isinstance(task.masked, Masked):
            queries = [other.masked.query for other in episode.tasks if isinstance(other.masked, Masked)]
            return queries.count(task.masked.query) / len(episode.tasks)
        return 1 / len(episode.tasks if episode.document.text else tasks)

    def penalised(task: Task, episode: Episode) -> Task:
        penalty = -weight * fraction(task, episode)
        parts = task.parts or {"unpenalised": task.reward}
        parts = parts | {"repeats": parts.get("repeats", 0) + penalty}
        return replace(task, reward=task.reward + penalty, parts=parts)

    return [replace(own, tasks=tuple(penalised(task, own) for task in own.tasks)) for own in episodes]
