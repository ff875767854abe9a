"""What becomes of a task that is like others: a random span takes its place, or it is penalised."""

import asyncio
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from megatron_alive.base.seeds import derive_seed
from megatron_alive.base.tasks import off_the_loop
from megatron_alive.config.schema import SelfPlayConfig
from megatron_alive.corpus.document import Document
from megatron_alive.selfplay.constructors import Construction, random_span
from megatron_alive.selfplay.episode import Episode, Problem, Task
from megatron_alive.selfplay.masking import Invalid, Masked, Masker
from megatron_alive.selfplay.sampler import Place
from megatron_alive.text.likeness import cluster_sizes

# So many random spans are drawn for a repeat. If none makes a new task, the repeat is played as it is.
DRAWS = 16


class Repeats:
    """Finds the repeats among one document's constructions. It goes by their order, and never by which ends first."""

    def __init__(
        self,
        constructions: Sequence[asyncio.Future[Construction]],
        document: Document,
        masker: Masker,
        config: SelfPlayConfig,
        place: Place,
    ) -> None:
        self._constructions = constructions
        self._document = document
        self._masker = masker
        self._draw = random_span(config.random_words)
        self._place = place

    async def original_of(self, number: int) -> int | None:
        """Returns the number of the first construction that makes the same task, if that is an earlier one."""
        _, own = await self._constructions[number]
        for earlier in range(number if isinstance(own, Masked) else 0):
            if _query((await self._constructions[earlier])[1]) == _query(own):
                return earlier
        return None

    async def replaced(self, number: int) -> Construction:
        """Returns a construction or, for a repeat, its output with a random span that no other task hides."""
        output, masked = await self._constructions[number]
        if await self.original_of(number) is None:
            return output, masked
        named = [(await construction)[1] for construction in self._constructions]
        return output, await off_the_loop(self._unused_span, named, number)

    def _unused_span(self, named: Sequence[Masked | Invalid], number: int) -> Masked | Invalid:
        """Every repeat draws the same spans, and takes the first that is left by the repeats before it."""
        queries = list(map(_query, named))
        earlier_repeats = sum(query is not None and query in queries[:n] for n, query in enumerate(queries[:number]))
        rng, used, unused = random.Random(derive_seed("repeats", self._place)), set(queries), []
        for _ in range(DRAWS * (earlier_repeats + 1)):
            drawn = self._masker.hide(self._draw(self._document, rng))
            if isinstance(drawn, Masked) and drawn.query not in used:
                used.add(drawn.query)
                unused.append(drawn)
                if len(unused) > earlier_repeats:
                    return drawn
        return named[number]


def _query(masked: Masked | Invalid) -> str | None:
    return masked.query if isinstance(masked, Masked) else None


def with_shared_rewards(tasks: Sequence[Task]) -> list[Task]:
    """Divides each span's reward among the constructions that named it, so that no span pays for ever."""
    originals = [number if task.repeats is None else task.repeats for number, task in enumerate(tasks)]
    copies = Counter(originals)
    return [replace(task, reward=tasks[n].reward / copies[n]) for task, n in zip(tasks, originals, strict=True)]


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
            queries = [_query(episode.as_constructed(other).masked) for other in episode.tasks]
            return queries.count(_query(episode.as_constructed(task).masked)) / len(episode.tasks)
        return 1 / len(episode.tasks if episode.document.text else tasks)

    def penalised(task: Task, episode: Episode) -> Task:
        penalty = -weight * fraction(task, episode)
        parts = task.parts or {"unpenalised": task.reward}
        parts = parts | {"repeats": parts.get("repeats", 0) + penalty}
        return replace(task, reward=task.reward + penalty, parts=parts)

    return [replace(own, tasks=tuple(penalised(task, own) for task in own.tasks)) for own in episodes]
