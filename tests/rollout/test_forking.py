"""vLLM's real scheduler with our forks, over a worker that stores in each slot which prefix it has computed.

So every read of the cache is checked exactly, also where a CPU's server cannot go: scheduling ahead, and the states
that a GPU's kernel writes in mid-chunk. test_families.py checks the numbers of a real server.
"""

import random
from collections import deque

import numpy as np
import pytest
import torch

from megatron_alive.rollout.vllm_plugin import patches, prompt_tree
from megatron_alive.rollout.vllm_plugin.prompt_tree import PromptTree
from tools.bench.live import distinct_tokens

pytestmark = pytest.mark.slow

BLOCK, WINDOW, CHECKPOINT_ALIGNMENT = 32, 40, 16
MODELS = {
    "attention": ["full"],
    "windows": ["full", "window"],
    "states": ["state", "state", "full"],
    "states from mid-chunk": ["checkpointed state", "full"],
}


class Engine:
    def __init__(self, model, kinds, ahead, blocks=4000, budget=256, scheduler_cls=None):
        from vllm import config
        from vllm.v1.core import kv_cache_utils
        from vllm.v1.kv_cache_interface import KVCacheConfig
        from vllm.v1.structured_output import StructuredOutputManager

        scheduling = config.SchedulerConfig(
            max_model_len=1024, is_encoder_decoder=False, max_num_batched_tokens=budget, max_num_seqs=32,
            async_scheduling=ahead, scheduler_cls=scheduler_cls,
        )  # fmt: skip
        cache = config.CacheConfig(block_size=BLOCK, enable_prefix_caching=True)
        cache.num_gpu_blocks = blocks
        whole = config.VllmConfig(device_config=config.DeviceConfig("cpu"))
        whole.model_config, whole.scheduler_config, whole.cache_config = model, scheduling, cache
        groups = [group_of(kind, f"layer {number}") for number, kind in enumerate(kinds)]
        layout = KVCacheConfig(blocks, [], groups, prefix_cache_retention_interval=0)
        self.scheduler = scheduling.get_scheduler_cls()(whole, layout, StructuredOutputManager(whole), BLOCK, BLOCK)
        kv_cache_utils.init_none_hash(digest)
        self.hasher = kv_cache_utils.get_request_block_hasher(BLOCK, digest)
        self.kinds, self.ahead, self.in_flight = kinds, ahead, deque()
        self.cache, self.tables, self.tokens, self.prompt_lengths = {}, {}, {}, {}
        self.version = self.computed = 0

    def add(self, prompt, max_tokens):
        from vllm import SamplingParams
        from vllm.v1.request import Request

        name = str(len(self.tokens))
        self.tokens[name], self.prompt_lengths[name] = list(prompt), len(prompt)
        sampling = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
        self.scheduler.add_request(Request(name, list(prompt), sampling, None, block_hasher=self.hasher))

    def step(self):
        output = self.scheduler.schedule()
        self.in_flight.append((output, self.execute(output)))
        while len(self.in_flight) > self.ahead:
            self.scheduler.update_from_output(*self.in_flight.popleft())

    def drain(self):
        while self.in_flight:
            self.scheduler.update_from_output(*self.in_flight.popleft())

    def finish(self):
        for _ in range(5000):
            if not self.scheduler.has_requests():
                return self.drain()
            self.step()
        raise AssertionError("Some requests wait for ever.")

    def take_new_weights(self):
        self.drain()
        assert self.scheduler.reset_prefix_cache(reset_running_requests=True)
        self.version += 1

    def content(self, name, length):
        return self.version, hash(tuple(self.tokens[name][:length]))

    def execute(self, output):
        from vllm.v1.outputs import ModelRunnerOutput

        for block in output.new_block_ids_to_zero or ():
            self.cache[block] = {}
        copies = output.kv_cache_block_copies or ()
        assert not {source for source, _ in copies} & {target for _, target in copies}, "A GPU copies them at once."
        self.cache |= {target: dict(self.cache[source]) for source, target in copies}

        starts, old = {}, output.scheduled_cached_reqs
        for new in output.scheduled_new_reqs:
            self.tables[new.req_id], starts[new.req_id] = list(map(list, new.block_ids)), new.num_computed_tokens
        for name, blocks, start in zip(old.req_ids, old.new_block_ids, old.num_computed_tokens, strict=True):
            starts[name] = start
            for table, more in zip(self.tables[name], blocks or (), strict=False):
                table += more
        chunks = [(name, starts[name], starts[name] + size) for name, size in output.num_scheduled_tokens.items()]
        for number, kind in enumerate(self.kinds):
            layer = self.recur if "state" in kind else self.attend
            layer(kind, [(name, self.tables[name][number], start, end) for name, start, end in chunks])

        sampled = []
        for name, start, end in chunks:
            self.computed += max(0, min(end, self.prompt_lengths[name]) - start)
            sampled.append([random.Random(f"{name} {end}").randrange(3)] if end == len(self.tokens[name]) else [])
            self.tokens[name] += sampled[-1]
        names = list(output.num_scheduled_tokens)
        return ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)

    def attend(self, kind, chunks):
        for name, table, start, end in chunks:
            for at in range(start, end):
                self.cache.setdefault(table[at // BLOCK], {})[at % BLOCK] = self.content(name, at + 1)
        for name, table, start, end in chunks:
            for at in range(max(0, start - WINDOW + 1) if kind == "window" else 0, end):
                assert self.cache[table[at // BLOCK]][at % BLOCK] == self.content(name, at + 1)

    def recur(self, kind, chunks):
        from vllm.model_executor.layers.mamba.checkpoint import compute_mamba_prefill_checkpoints

        for name, table, start, _ in chunks:
            assert not start or self.cache[table[(start - 1) // BLOCK]]["state"] == self.content(name, start)
        written = [table[(end - 1) // BLOCK] for _, table, _, end in chunks]
        assert len(set(written)) == len(written)
        for name, table, start, end in chunks:
            self.cache[table[(end - 1) // BLOCK]] = {"state": self.content(name, end)}
            alignment = CHECKPOINT_ALIGNMENT if kind == "checkpointed state" else None
            [offset], [column] = compute_mamba_prefill_checkpoints(
                [end], [end - start], BLOCK, BLOCK, alignment, BLOCK, 0
            )
            if offset:
                self.cache[table[column]] = {"state": self.content(name, start + offset)}


def digest(value):
    from vllm.utils.hashing import sha256

    return sha256(value)


def group_of(kind, layer):
    from vllm.v1.core import single_type_kv_cache_manager as managers
    from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup, MambaSpec

    keys = AttentionSpec(BLOCK, num_kv_heads=1, head_size=1, dtype=torch.float32)
    state = MambaSpec(BLOCK, shapes=((1,),), dtypes=(torch.float32,))
    checkpoints = {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": CHECKPOINT_ALIGNMENT}
    configs = {
        "full": managers.FullAttentionManager.layer_config(keys),
        "window": managers.SlidingWindowManager.layer_config(keys, sliding_window=WINDOW),
        "state": managers.MambaManager.layer_config(state, enable_prefix_caching=True),
        "checkpointed state": managers.MambaManager.layer_config(state, enable_prefix_caching=True, **checkpoints),
    }
    return KVCacheGroup.from_layers({layer: configs[kind]})


@pytest.fixture(scope="module")
def model(tiny):
    from vllm.config import ModelConfig, SchedulerConfig

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SchedulerConfig, "get_scheduler_cls", SchedulerConfig.get_scheduler_cls)
        patches.share_prefixes_to_the_token()
        yield ModelConfig(str(tiny("llama")), dtype="float32", skip_tokenizer_init=True)


def words(source, count):
    return [source.randrange(3, 1000) for _ in range(count)]


def play(engine, source):
    """Returns the prompts of a step with two tasks. Its requests arrive a few at a time, and reviews after all else."""
    templates = random.Random(0)
    opening, shared_ending, solve, review = (words(templates, count) for count in (45, 20, 30, 25))
    queries = [opening + words(source, 150) + shared_ending for _ in range(2)]
    solving = [query + solve for query in queries for _ in range(8)]
    reviewing = [query + review + words(source, 20) for query in queries for _ in range(4)]
    for prompts in (solving, reviewing):
        for prompt in prompts:
            engine.add(prompt, max_tokens=5)
            if source.random() < 0.3:
                engine.step()
        engine.finish()
    return solving + reviewing


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("kinds", MODELS)
def test_a_steps_distinct_prompt_tokens_are_computed_about_once(model, kinds, ahead):
    def computed_over_distinct(**options):
        engine, source = Engine(model, MODELS[kinds], ahead, **options), random.Random(1)
        play(engine, source)
        engine.take_new_weights()
        engine.computed = 0
        prompts = play(engine, source)
        return engine.computed / distinct_tokens(list(map(np.array, prompts)))

    assert 1 <= computed_over_distinct() < 1.1
    stock = "async_scheduler.AsyncScheduler" if ahead else "scheduler.Scheduler"
    assert computed_over_distinct(scheduler_cls=f"vllm.v1.core.sched.{stock}") > 1.3, "vLLM no longer needs the patch."


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("kinds", MODELS)
def test_every_read_is_right_through_evictions_preemptions_aborts_pauses_and_new_weights(
    model, monkeypatch, kinds, ahead
):
    from vllm.v1.core.sched.interface import PauseState
    from vllm.v1.request import RequestStatus

    monkeypatch.setattr(prompt_tree, "MAX_PROMPTS", 25)
    for seed, (blocks, budget) in enumerate([(24, 48), (40, 256), (400, 100)]):
        engine, source, prompts = Engine(model, MODELS[kinds], ahead, blocks, budget), random.Random(seed), [[]]
        for _ in range(150):
            earlier = source.choice(prompts[-6:])
            shared = earlier[: source.choice([BLOCK, BLOCK + 1, source.randrange(100), 100])]
            prompts.append(shared + words(source, source.choice([0, 0, 1, 5, 40]) or not shared))
            engine.add(prompts[-1], max_tokens=source.choice([1, 3, 36]))
            for _ in range(source.choice([0, 0, 1, 4])):
                engine.step()
            if (event := source.random()) < 0.04:
                engine.take_new_weights()
            elif event < 0.08:
                engine.scheduler.finish_requests(str(len(engine.tokens) - 1), RequestStatus.FINISHED_ABORTED)
            elif event < 0.12:
                engine.scheduler.set_pause_state(PauseState.PAUSED_ALL)
                engine.step()
                engine.scheduler.set_pause_state(PauseState.UNPAUSED)
        engine.finish()
        assert engine.scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == blocks - 1


def test_the_tree_foresees_a_fork_at_an_ending_where_prompts_have_parted_even_after_it_starts_afresh(monkeypatch):
    def forks(*prompt):
        return [fork.length for fork in tree.forks(np.array(prompt, np.int32))]

    monkeypatch.setattr(prompt_tree, "MAX_PROMPTS", 4)
    tree = PromptTree()
    assert forks(1, 1, 1, 7, 8) == [5]
    assert forks(1, 1, 1, 9) == [3, 4]
    assert forks(2, 2, 7, 8) == [2, 4]
    assert forks(1, 4) == [1, 2]
    assert forks(1, 1, 1, 1, 7, 8) == [4, 6]
