"""Has vLLM's scheduler share prompts' prefixes to the token, where its own cache shares only whole blocks.

A request starts from the blocks of another that has computed its prefix, and waits a step or two for one that is doing
so. Copying the last, partly shared block is vLLM's own work, which it does for `--prefix-match-unit`.
"""

from dataclasses import dataclass
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from vllm.utils.math_utils import cdiv
from vllm.v1.core.kv_cache_utils import BlockHash, KVCacheBlock, make_block_hash_with_group_id
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.request import Request, RequestStatus

from megatron_alive.rollout.vllm_plugin.prompt_tree import Fork, PromptTree

# Fewer tokens than this are not worth a step of waiting, or a copy of a state.
MIN_SHARED_TOKENS = 4

Tables = list[list[KVCacheBlock]]  # a request's blocks in each of the cache's groups of layers


@dataclass(frozen=True)
class Cached:
    """The blocks of a request that had computed `length` tokens. Any of them may have been reused since."""

    tables: Tables
    length: int
    noted_at: int


class CachedPrefixes:
    """Keeps track of blocks without holding any, so vLLM evicts them, and resets its cache, as it always does."""

    def __init__(self, cache: Any) -> None:
        self._pool = cache.block_pool
        self._groups = cache.coordinator.single_type_managers
        self._recurrent_groups = [group for group in self._groups if isinstance(group, MambaManager)]
        self.is_recurrent = bool(self._recurrent_groups)
        self._clock = count()
        self._intact_since: dict[int, int] = {}  # by a block's id

    def note(self, request: Request, states: dict[int, KVCacheBlock] | None = None) -> Cached:
        """Returns what a request has computed. `states` take the place of its own, which its next token overwrites."""
        now, length, tables = next(self._clock), request.num_computed_tokens, []
        for number, group in enumerate(self._groups):
            table = group.req_to_blocks[request.request_id][: cdiv(length, group.block_size)]
            if states and number in states:
                table[-1] = states[number]
            unwatched = [block for block in table if not block.is_null and block.block_id not in self._intact_since]
            self._intact_since |= {block.block_id: now for block in unwatched}
            self._pool.touch(unwatched)
            self._pool.unpin_blocks(unwatched, on_reuse=lambda block: self._intact_since.pop(block.block_id))
            tables.append(table)
        return Cached(tables, length, now)

    def keep(self, cached: Cached) -> Cached:
        """Gives its last blocks a key if they have none, since vLLM reuses a free block without one first."""
        for number, table in enumerate(cached.tables):
            if table[-1].block_hash is None:
                key = make_block_hash_with_group_id(BlockHash(b"fork %d" % table[-1].block_id), number)
                self._pool._insert_block_hash(key, table[-1], num_tokens=0)
        return cached

    def copy_states(self, request: Request) -> dict[int, KVCacheBlock]:
        """Has the coming step copy a request's states before it computes. The caller must free the copies."""
        if self._pool.get_num_free_blocks() < len(self._recurrent_groups):
            return {}
        copies = {}
        for group in self._recurrent_groups:
            state = group.req_to_blocks[request.request_id][(request.num_computed_tokens - 1) // group.block_size]
            [copy] = self._pool.get_new_blocks(1)
            self._pool.touch([state, copy])  # The scheduler frees both ends of a copy.
            group._pending_cow_copies.append((state, copy))
            copies[group.kv_cache_group_id] = copy
        return copies

    def tables_at(self, fork: Fork) -> Tables | None:
        """Returns the blocks from which a request can go on after a fork, if they are all intact."""
        cached = fork.cached
        if cached is None or (self.is_recurrent and cached.length != fork.length):
            return None
        tables = []
        for group, table in zip(self._groups, cached.tables, strict=True):
            unread = group.get_num_skipped_tokens(fork.length) // group.block_size  # before a window, or a state
            blocks = table[unread : cdiv(fork.length, group.block_size)]
            if not all(self._intact_since.get(block.block_id, np.inf) <= cached.noted_at for block in blocks):
                return None
            tables.append([self._pool.null_block] * unread + blocks)
        return tables


class ForkingScheduler(Scheduler):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._tree = PromptTree()
        self._prefixes = CachedPrefixes(self.kv_cache_manager)
        self._prompts: WeakKeyDictionary[Request, NDArray[np.int32]] = WeakKeyDictionary()
        # vLLM keeps routes only by whole blocks. The rest are its other ways to lay out or fill the cache.
        cache = self.cache_config
        has_other_ways = self.connector or cache.prefix_match_unit or cache.use_replayssm or self.dcp_world_size > 1
        self._can_fork = cache.enable_prefix_caching and not (self.aux_output_connector or has_other_ways)
        self._stopped: list[tuple[Request, Fork]] = []  # the recurrent requests whose last chunk ended at a fork

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        # Anything else that vLLM keys its cache by would make equal tokens differ.
        has_more = request.lora_request or request.cache_salt or request.mm_features or request.resumable
        if self._can_fork and request.prompt_embeds is None and request.prefix_cache_hit_limit is None and not has_more:
            self._prompts[request] = np.array(request.prompt_token_ids[:-1], np.int32)  # Logits need the last token.
            self._forks(request)

    def schedule(self, *arguments: Any, **options: Any) -> SchedulerOutput:
        """Blocks are copied before a step computes. So a state can be shared in the step that overwrites it."""
        copying = []
        for request, fork in self._stopped:
            if request.status == RequestStatus.RUNNING:
                states = self._prefixes.copy_states(request)
                fork.cached = self._prefixes.note(request)
                copying.append((fork, states, self._prefixes.note(request, states) if states else None))
        self._stopped = []

        output = super().schedule(*arguments, **options)

        for fork, states, copied in copying:
            fork.cached = self._prefixes.keep(copied) if copied and output.total_num_scheduled_tokens else None
            self.kv_cache_manager.block_pool.free_blocks(states.values())
        for request_id, tokens in output.num_scheduled_tokens.items():
            request = self.requests[request_id]
            if request.num_computed_tokens - tokens < request.num_prompt_tokens:
                self._note_chunk(request, start=request.num_computed_tokens - tokens)
        return output

    def _forks(self, request: Request) -> list[Fork]:
        return self._tree.forks(self._prompts[request]) if request in self._prompts else []

    def _note_chunk(self, request: Request, start: int) -> None:
        passed = [fork for fork in self._forks(request) if start < fork.length <= request.num_computed_tokens]
        if self._prefixes.is_recurrent:
            self._stopped += [(request, fork) for fork in passed if fork.length == request.num_computed_tokens]
        elif passed:
            cached = self._prefixes.keep(self._prefixes.note(request))
            for fork in passed:
                fork.cached = cached

    def _longest_hit(self, request: Request, limit: int | None = None) -> tuple[Any, int, int, bool]:
        blocks, length, junction, has_diverged = super()._get_local_prefix_cache_hit(request, limit)
        for fork in reversed(self._forks(request)):
            if fork.length > length and (tables := self._prefixes.tables_at(fork)):
                blocks, length = self.kv_cache_manager.create_kv_cache_blocks(tuple(tables)), fork.length
        return blocks, length, junction, has_diverged

    def _is_being_computed(self, fork: Fork) -> bool:
        other = self.requests.get(fork.computed_by)
        return other is not None and other.status == RequestStatus.RUNNING and other.num_computed_tokens < fork.length

    # vLLM calls these three in this order when it considers a waiting request, and the last for running ones too.

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        """Tells whether a request may start, and need not wait for another to compute its prefix."""
        coming = [fork.length for fork in self._forks(request) if self._is_being_computed(fork)]
        if coming and coming[-1] - self._longest_hit(request)[1] >= MIN_SHARED_TOKENS:
            return False
        return super()._handle_blocked_waiting_request(request)

    def _get_local_prefix_cache_hit(self, request: Request, limit: int | None = None) -> tuple[Any, int, int, bool]:
        blocks, length, junction, has_diverged = self._longest_hit(request, limit)
        for fork in self._forks(request):
            if fork.length > length and not self._is_being_computed(fork):
                fork.computed_by = request.request_id
        return blocks, length, junction, has_diverged

    def _mamba_block_aligned_split(self, request: Request, tokens: int, hit: int = 0, external: int = 0) -> int:
        """Ends a recurrent model's chunk at the next fork, since only the state at a chunk's end can be kept."""
        tokens = super()._mamba_block_aligned_split(request, tokens, hit, external)
        start = request.num_computed_tokens + hit + external
        if start >= request.num_prompt_tokens:
            return tokens
        distances = [fork.length - start for fork in self._forks(request)]
        return min([tokens, *(distance for distance in distances if distance >= MIN_SHARED_TOKENS)])


class AsyncForkingScheduler(ForkingScheduler, AsyncScheduler):
    """For a GPU, where vLLM schedules a step while the one before it still runs."""
