"""The three schedules, with the real driver, on servers and ranks that only take the 30B's modelled time.

It measures the driver's scheduling. That the 30B would take these times on H100s is an estimate.
"""

import asyncio
import json
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import httpx

from megatron_alive import Config, load_config
from megatron_alive.actor.data_parallel import UpdateResult
from megatron_alive.actor.messages import RankInfo
from megatron_alive.base.stop import Stop
from megatron_alive.config.keys import with_values
from megatron_alive.driver.actor import Actor
from megatron_alive.driver.colocation import ColocatedPolicies
from megatron_alive.driver.loop import Loop
from megatron_alive.driver.policies import Policies, Policy
from megatron_alive.driver.preflight import preflight
from megatron_alive.driver.selfplay_source import SelfPlaySource
from megatron_alive.driver.train import open_loop
from megatron_alive.models.locate import locate_model
from megatron_alive.plan.estimate import make_plan
from megatron_alive.plan.roofline import StepSeconds, decoding_seconds
from megatron_alive.plan.run import planned_run
from megatron_alive.plan.shipped_models import SHIPPED_MODELS
from megatron_alive.process.placement import decide_sharing
from megatron_alive.records.folder import RunFolder
from megatron_alive.rollout.request import Destination
from megatron_alive.rollout.servers import ServerPool
from tools.bench.figures import REPEATS, Figure, spread
from tools.bench.stand_in import SPANS
from tools.bench.work import SMOL, prose

SERVERS = 8
SPEED_UP = 8  # of all times
# The driver's own work is not sped up. With four times the documents it would otherwise be the slowest part.
SPEED_UP_WHEN_FULL = 2
CONTEXT = 2000  # the mean length of a sequence that is being decoded
SEPARATE, COLOCATED = "qwen3-30b-a3b-base-separate", "qwen3-30b-a3b-base"


@dataclass(frozen=True)
class Measured:
    seconds: list[float]  # of each step, scaled back up
    productivity: list[float]  # in each step, the tokens over those of servers that are always full
    busiest: float  # the most tokens of a server, over the mean


class TimedRanks:
    """Stands in for a RankGroup."""

    def __init__(self, seconds: StepSeconds, speed_up: float) -> None:
        self._seconds = seconds
        self._speed_up = speed_up
        self.info = [RankInfo(data_rank=0, kernels="", allocated_bytes={}, gpu_bytes=0, peak_flops=1.0)]

    def update(self, updates: Sequence[object], *_: object) -> list[UpdateResult]:
        time.sleep(self._seconds.update / self._speed_up)
        return [UpdateResult(1.0, 0, 0, Counter(), {}) for _ in updates]

    def publish(self, destination: Destination, version: str) -> dict[str, str]:
        query: dict[str, Any] = {"version": version, "seconds": self._seconds.publish / self._speed_up}
        with ThreadPoolExecutor(SERVERS) as threads:
            list(threads.map(lambda url: _get(f"{url}/publishing", query), destination.urls))
        return {}

    def reload(self) -> None:
        time.sleep(self._seconds.switch / self._speed_up)

    def has_sound_weights(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return lambda *_, **__: 0  # Its other commands take no time.


def measure(scratch: Path) -> Iterator[Figure]:
    _write_corpus(scratch)
    runs = {
        "Separate GPUs, on-policy": _run(scratch, SEPARATE),
        "Colocated": _run(scratch, COLOCATED),
        "Lagging by up to 1": _run(scratch, SEPARATE, "rollout.max_staleness=1"),
        "Lagging by up to 2": _run(scratch, SEPARATE, "rollout.max_staleness=2"),
    }
    slowest = fmean(runs["Separate GPUs, on-policy"].seconds)
    for name, run in runs.items():
        details = f"a step {spread(run.seconds, '{:.0f} s')}; servers at {spread(run.productivity, '{:.0%}')} of full"
        yield Figure(f"{name}: speed-up", [slowest / seconds for seconds in run.seconds], "{:.2f}×", details=details)
    busiest = [max(run.busiest for run in runs.values())]
    yield Figure(
        "The busiest server's tokens over the mean", busiest, "{:.2f}×", at_most=1.15, details="in any of them"
    )


def saturation(scratch: Path) -> Iterator[Figure]:
    """Servers can be always full only where they are the slower side, so this has more documents, ranks and lag."""
    _write_corpus(scratch)
    settings = "rollout.max_staleness=3", "selfplay.documents_per_step=32", "parallel.data=32"
    run = _run(scratch, SEPARATE, *settings, speed_up=SPEED_UP_WHEN_FULL)
    name, details = "Lagging servers' tokens, over those when always full", f"a step {spread(run.seconds, '{:.0f} s')}"
    yield Figure(name, run.productivity, "{:.0%}", at_least=0.9, details=details)
    yield Figure("The busiest of them over the mean", [run.busiest], "{:.2f}×", at_most=1.15)


def _write_corpus(scratch: Path) -> None:
    lines = [json.dumps({"text": f"{' '.join(SPANS)}. {prose(n, 4)}"}) + "\n" for n in range(512)]
    (scratch / "corpus.jsonl").write_text("".join(lines))


def _run(scratch: Path, recipe: str, *settings: str, speed_up: float = SPEED_UP) -> Measured:
    """Runs the real loop. Only the tokenizer, the documents and the outputs are smaller than the recipe's."""
    if recipe == SEPARATE:  # Its 16 GPUs make as many servers as there are stand-ins.
        settings = f"rollout.servers={SERVERS}", f"rollout.tensor={16 // SERVERS}", *settings
    real = load_config(recipe, "paper", "eval.heldout_documents=0", "run.patience=0", *settings)
    architecture = SHIPPED_MODELS[real.model.path]
    batches = range(1, real.rollout.max_requests + 1)
    planned = planned_run(real, architecture)
    step_seconds = [decoding_seconds(planned, batch, CONTEXT) / speed_up for batch in batches]

    folder = RunFolder(scratch / f"run-{len(list(scratch.iterdir()))}")
    folder.path.mkdir()
    config = _with_small_texts(real, scratch, folder)
    inputs = preflight(config)
    sharing = decide_sharing(inputs.resolved.models, config.rollout, on_gpu=False)
    with (
        _timed_servers(step_seconds) as urls,
        closing(ServerPool(config.rollout, [], urls, sharing, scratch, Stop())) as servers,
    ):
        servers.make_ready()
        ranks: Any = TimedRanks(make_plan(real).step_seconds, speed_up)
        policy = Policy(inputs.policy, Actor(ranks, config.objective, config.optimizer, config.run.steps), servers)
        policies = ColocatedPolicies([policy], sharing.server_memory) if sharing.colocated else Policies([policy])
        with open_loop(inputs, SelfPlaySource(inputs, Stop()), policies, Stop()) as loop:
            times, tokens = asyncio.run(_take_steps(loop, urls, config.rollout.max_staleness))

    full_rate = SERVERS * len(step_seconds) / step_seconds[-1]
    seconds = [after - before for before, after in pairwise(times)]
    produced = [sum(after) - sum(before) for before, after in pairwise(tokens)]
    by_server = [after - before for before, after in zip(tokens[0], tokens[-1], strict=True)]
    productivity = [own / taken / full_rate for own, taken in zip(produced, seconds, strict=True)]
    steps = config.rollout.max_staleness + 1
    return Measured([speed_up * taken / steps for taken in seconds], productivity, max(by_server) / fmean(by_server))


async def _take_steps(loop: Loop, urls: list[str], staleness: int) -> tuple[list[float], list[list[float]]]:
    """Returns the time and each server's tokens after each round of `staleness` + 1 steps. The first fills the loop."""
    times, tokens = [], []
    async with loop.rollouts.opened() as rollouts:
        await rollouts.publish()
        for _ in range(1 + REPEATS):
            for _ in range(staleness + 1):
                await loop.take_step(rollouts.progress.step + 1)
            times.append(time.monotonic())
            tokens.append([_get(f"{url}/tokens", {}).json()["tokens"] for url in urls])
    return times, tokens


def _with_small_texts(real: Config, scratch: Path, folder: RunFolder) -> Config:
    small = {"model.path": SMOL, "data.path": str(scratch / "corpus.jsonl"), "data.max_tokens": 256}
    alone = {f"parallel.{name}": 1 for name in ("tensor", "pipeline", "expert", "data")} | {"rollout.tensor": 1}
    return with_values(real, small | alone | {"run.dir": str(folder.path), "run.tensorboard": False})


@contextmanager
def _timed_servers(step_seconds: list[float]) -> Iterator[list[str]]:
    command = [sys.executable, "-m", "tools.bench.timed_servers", str(locate_model(SMOL)), str(SERVERS)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as servers:
        try:
            assert servers.stdin and servers.stdout
            print(json.dumps(step_seconds), file=servers.stdin, flush=True)
            yield [f"http://127.0.0.1:{port}" for port in json.loads(servers.stdout.readline())]
        finally:
            servers.kill()


def _get(url: str, query: dict[str, Any]) -> httpx.Response:
    return httpx.get(url, params=query, timeout=60, trust_env=False, verify=False).raise_for_status()
