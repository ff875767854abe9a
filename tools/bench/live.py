"""Self-play beside the bare server, and what a step spends outside the two engines."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile
from operator import eq
from pathlib import Path
from unittest.mock import patch

from megatron_alive.base.stop import Stop
from megatron_alive.config.variants import Phase
from megatron_alive.driver.loop import Loop
from megatron_alive.driver.policies import Policy
from megatron_alive.driver.preflight import preflight
from megatron_alive.driver.selfplay_source import SelfPlaySource, StepRequests
from megatron_alive.driver.sources import Progress
from megatron_alive.driver.train import open_loop
from megatron_alive.objective.samples import Ids
from megatron_alive.records.folder import RunFolder
from megatron_alive.rollout.client import Client
from megatron_alive.rollout.request import Completion, Request
from megatron_alive.selfplay.sampler import Sampler
from tools.bench.figures import REPEATS, Figure, ratios, spread
from tools.bench.ours import configured, started

# With more memory than the recipe allows itself, so that the cache can hold a whole step.
QUICKSTART = "quickstart", "actor.row_tokens=2048", "rollout.cpu_cache_gb=2"
Exchange = tuple[Request, Completion]


class Recorded(SelfPlaySource):
    """Also keeps the last step's requests, with their answers, in the order in which they were answered."""

    exchanges: list[Exchange]

    def _sampler(self, policy: Policy, requests: StepRequests, current: Phase) -> Sampler:
        self.exchanges = []
        generate = requests.generate

        async def recording(request: Request) -> Completion:
            completion = await generate(request)
            self.exchanges.append((request, completion))
            return completion

        vars(requests)["generate"] = recording
        return super()._sampler(policy, requests, current)


def selfplay(scratch: Path) -> Iterator[Figure]:
    sizes = "documents_per_step=2", "tasks_per_document=8", "solutions_per_task=16"
    config = configured(*QUICKSTART, f"run.dir={scratch}", *(f"selfplay.{size}" for size in sizes))
    own, bare, hits, requests = [], [], [], []
    inputs = preflight(config)
    with started(inputs.config, inputs.policy) as policies:
        live = Recorded(inputs, Stop())
        for step in range(REPEATS):
            asyncio.run(policies.publish(0))  # This empties the prefix cache.
            start, metrics = time.perf_counter(), live.play_alone(policies, Progress(step, 2 * step)).metrics
            own.append((metrics["tokens/generated"] or 0) / (time.perf_counter() - start))
            hits.append((metrics["tokens/cached"] or 0) / _possible_hits(exchanges := live.exchanges))
            requests.append(len(exchanges))
            asyncio.run(policies.publish(0))
            bare.append(asyncio.run(_all_at_once(policies.main, exchanges, config.rollout.max_requests)))
    details = f"{spread(own, '{:.0f}')} against {spread(bare, '{:.0f}')} tokens/s; {spread(requests, '{}')} requests"
    yield Figure("Self-play's share of the server's throughput", ratios(own, bare), "{:.0%}", 0.9, details=details)
    yield Figure("Its share of the possible prefix-cache hits", hits, "{:.1%}", at_least=0.95)


async def _all_at_once(policy: Policy, exchanges: Sequence[Exchange], max_requests: int) -> float:
    async with policy.servers.client(Client, max_requests) as client:
        start = time.perf_counter()
        completions = await asyncio.gather(*(client.generate(request) for request, _ in exchanges))
        return sum(len(completion.ids) for completion in completions) / (time.perf_counter() - start)


def distinct_tokens(prompts: Sequence[Ids]) -> int:
    """Returns the size of the prompts' prefix tree."""
    ordered = sorted(prompt.tolist() for prompt in prompts)
    shared = sum(len(list(takewhile(bool, map(eq, before, own)))) for before, own in pairwise(ordered))
    return sum(map(len, ordered)) - shared


def _possible_hits(exchanges: Sequence[Exchange]) -> int:
    """If every token that a prompt shares with any other were computed once. Its last token always is computed."""
    shareable = [request.prompt_ids[:-1] for request, _ in exchanges]
    return sum(map(len, shareable)) - distinct_tokens(shareable)


def overhead(scratch: Path) -> Iterator[Figure]:
    """All the driver's processor time counts, even that which it spends while the server works."""
    config = configured(*QUICKSTART, f"run.dir={scratch}", f"run.steps={1 + REPEATS}")
    inputs, used, take_step = preflight(config), [], Loop.take_step

    async def take_timed_step(loop: Loop, step: int) -> None:
        start = time.process_time()
        await take_step(loop, step)
        used.append(time.process_time() - start)

    with (
        patch.object(Loop, "take_step", take_timed_step),
        started(inputs.config, inputs.policy) as policies,
        open_loop(inputs, SelfPlaySource(inputs, Stop()), policies, Stop()) as loop,
    ):
        asyncio.run(loop.run())
    del used[0]  # The first step only warms up.
    steps, publishing = (
        [step[f"seconds/{key}"] for step in RunFolder(scratch).read_metrics()[1:]] for key in ("step", "publish")
    )
    details = f"driver {spread(used, '{:.2f} s')}, publishing {spread(publishing, '{:.2f} s')}, step {spread(steps)}"
    shares = ratios([a + b for a, b in zip(used, publishing, strict=True)], steps)
    yield Figure("All else in a quickstart step", shares, "{:.1%}", at_most=0.05, details=details)
