"""Shards a step's updates over the data-parallel ranks, and merges what the ranks report of each."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from megatron_alive.actor.arithmetic import attention_span
from megatron_alive.actor.messages import RankUpdate, Update
from megatron_alive.actor.packing import Row, pack
from megatron_alive.actor.settings import ActorSettings
from megatron_alive.actor.utilisation import needed_flops
from megatron_alive.models.architecture import Architecture
from megatron_alive.objective.samples import Sample, WeightedSample
from megatron_alive.objective.terms import loss_terms

# What a token costs in an update, in forward passes.
TRAINING_PASSES = 3
SHORT_ANSWER_TOKENS = 128
# In a delta net each branch has a state, and may repeat a chunk of its ancestors. That takes so many tokens' room.
DELTA_NET_BRANCH_TOKENS = 64


@dataclass(frozen=True)
class UpdateResult:
    grad_norm: float  # before clipping; if it is not finite, the update was skipped
    tokens: int  # in all the ranks' rows
    flops: int  # that those rows need
    sums: Counter[str]  # over all tokens: see `term_loss`
    expert_load: dict[int, NDArray[np.int64]]  # by layer, the number of tokens that each expert got


def shard_updates(
    updates: Sequence[Sequence[WeightedSample]],
    settings: ActorSettings,
    architecture: Architecture,
    importance_weights: bool,
) -> list[list[Update]]:
    """Packs each update's samples into rows. Returns, for each data-parallel rank, its own rows of each update."""

    def pack_samples(samples: Sequence[WeightedSample]) -> list[list[Row]]:
        return _pack_for_ranks(samples, settings, architecture, with_routes=settings.replay_routing == "sampler")

    def shard(number: int, samples: Sequence[WeightedSample]) -> list[Update]:
        compared, others = _set_apart(samples, _skippable_passes(number, settings), settings.parallel.data)
        rows_by_rank = pack_samples(compared)
        compared_rows = len(rows_by_rank[0])
        if others:
            rows_by_rank = [first + rest for first, rest in zip(rows_by_rank, pack_samples(others), strict=True)]
        tokens = sum(len(row.tokens) for rows in rows_by_rank for row in rows)
        return [Update(rows, tokens, importance_weights, compared_rows) for rows in rows_by_rank]

    with ThreadPoolExecutor() as threads:
        by_update = list(threads.map(shard, range(len(updates)), updates))
    return [list(own) for own in zip(*by_update, strict=True)]


def shard_hinted(
    items: Sequence[WeightedSample], settings: ActorSettings, architecture: Architecture
) -> list[list[Row]]:
    """Packs each response after its hinted prompt. Returns each data-parallel rank's rows."""
    hinted = []
    for item in items:
        assert item.sample.hinted_prompt_ids is not None
        hinted.append(replace(item, sample=replace(item.sample, prompt_ids=item.sample.hinted_prompt_ids)))
    return _pack_for_ranks(hinted, settings, architecture, with_routes=False)


def _pack_for_ranks(
    items: Sequence[WeightedSample], settings: ActorSettings, architecture: Architecture, with_routes: bool
) -> list[list[Row]]:
    parallel, span = settings.parallel, attention_span(architecture, settings.row_tokens)
    branch_tokens = DELTA_NET_BRANCH_TOKENS if architecture.features.delta_net else 0
    return pack(items, settings.row_tokens, parallel.data, parallel.tensor, span, with_routes, branch_tokens)


def fullest_update(settings: ActorSettings, architecture: Architecture, longest_sequence: int) -> Update:
    """Returns as many of the largest rows as a pipeline has in flight. Their tokens are random, and all trained.

    A delta net keeps a state for every branch, so its row is a query with many short answers.
    """
    parallel, rng = settings.parallel, np.random.default_rng(0)
    tokens = max(settings.row_tokens, longest_sequence)
    shared, length = 0, longest_sequence
    if architecture.features.delta_net:
        shared = length = min(SHORT_ANSWER_TOKENS, longest_sequence // 2)
    query = rng.integers(architecture.vocabulary, size=shared, dtype=np.int32)
    term, items = loss_terms(settings.objective)["solver"], []
    for start in range(shared, tokens, length):
        ids = rng.integers(architecture.vocabulary, size=min(length, tokens - start) + 1, dtype=np.int32)
        sample = Sample(0, "solver", np.append(query, ids[:1]), ids[1:], advantage=1.0)
        items.append(WeightedSample(sample, term, loss_weight=1.0))
    ((row,),) = pack(items, tokens + parallel.tensor, ranks=1, multiple=parallel.tensor, span=1)
    return Update([row] * parallel.pipeline, parallel.pipeline * tokens, importance_weights=False, compared_rows=0)


def _skippable_passes(update: int, settings: ActorSettings) -> int:
    """Returns how many of the forward passes before this update a likelihood term has no use for."""
    if settings.replay_routing:  # Its experts come from the pass at the old weights, or from the rows that it shares.
        return 0
    return int(update > 0) + int(settings.objective.has_kl)


def _set_apart(
    samples: Sequence[WeightedSample], passes: int, ranks: int
) -> tuple[Sequence[WeightedSample], Sequence[WeightedSample]]:
    """Returns the samples that go through those passes, and the others, which get rows of their own.

    Merely leaving samples out of a row's earlier pass would change its shapes, and so its rounding, which a tight clip
    takes for a change of the policy. Rows of their own need the shared queries again, so short samples stay.
    """
    compared, others = [], []
    for item in samples:
        if item.term.is_tempered:
            compared.append(item)
        else:
            others.append(item)
    if not (passes and compared):
        return samples, []
    queries = {item.sample.prompt_ids.tobytes(): len(item.sample.prompt_ids) for item in compared}.values()
    repeated_tokens = sum(queries) + (ranks - 1) * max(queries)
    saved_tokens = sum(len(item.sample.response_ids) for item in others)
    return (compared, others) if passes * saved_tokens > TRAINING_PASSES * repeated_tokens else (samples, [])


def merge_results(shares: Sequence[Update], replies: Sequence[RankUpdate], architecture: Architecture) -> UpdateResult:
    """Adds up all the ranks' replies about one update, of which each data-parallel rank had a share."""
    sums: Counter[str] = Counter()
    expert_load: dict[int, NDArray[np.int64]] = {}
    for reply in replies:
        sums.update(reply.sums)
        for layer, counts in reply.expert_load.items():
            expert_load[layer] = expert_load.get(layer, 0) + np.array(counts)
    flops = sum(needed_flops(share.rows, architecture) for share in shares)
    return UpdateResult(replies[0].grad_norm, shares[0].tokens, flops, sums, expert_load)
