"""Plays enough documents for a step, and turns them into its samples."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace

from megatron_alive.base.seeds import permuted_index
from megatron_alive.base.tasks import off_the_loop
from megatron_alive.config.schema import ObjectiveConfig, SelfPlayConfig
from megatron_alive.objective.samples import Sample
from megatron_alive.objective.terms import POLICY_TERMS
from megatron_alive.selfplay.episode import Episode


def may_refill(terms: Collection[str], objective: ObjectiveConfig) -> bool:
    """Tells whether a step may take more than one round of documents."""
    return objective.filter_groups and objective.max_rounds > 1 and "solver" in terms


async def fill_step(
    play_round: Callable[[int], Awaitable[list[Episode]]],
    terms: Collection[str],
    objective: ObjectiveConfig,
    selfplay: SelfPlayConfig,
) -> tuple[list[Episode], list[Sample]]:
    """Plays one round or, under DAPO's filter, as many as give the step D × M solver groups with unequal rewards.

    `play_round` takes the number of its first document. All episodes are returned, even those past the last one
    needed, which give no samples.
    """
    refills = may_refill(terms, objective)
    missing = selfplay.documents_per_step * selfplay.tasks_per_document
    episodes: list[Episode] = []
    samples: list[Sample] = []
    rounds = objective.max_rounds if refills else 1
    for _ in range(rounds):
        if missing <= 0:
            break
        for episode in await play_round(len(episodes)):
            if missing > 0:
                samples += await off_the_loop(episode.samples, len(episodes), terms, objective.filter_groups)
                if refills:
                    missing -= sum(task.has_spread for task in episode.tasks)
            episodes.append(episode)
    return episodes, samples


def with_shuffled_advantages(samples: list[Sample], key: object) -> list[Sample]:
    """Permutes the advantages among the samples of each policy term. `key` seeds the permutation."""
    shuffled = list(samples)
    for term in POLICY_TERMS:
        indices = [index for index, sample in enumerate(samples) if sample.term == term]
        for number, index in enumerate(indices):
            other = indices[permuted_index(number, len(indices), (key, term))]
            shuffled[index] = replace(samples[index], advantage=samples[other].advantage)
    return shuffled
