"""Where a step's samples come from: live self-play, or a recording."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from megatron_alive.actor.group import ActorGroup, Metrics
from megatron_alive.checkpoint.history import Progress
from megatron_alive.config.schema import Config
from megatron_alive.errors import ServerError
from megatron_alive.objective.samples import Sample
from megatron_alive.preflight import Inputs
from megatron_alive.report.samples import read_samples, sample_file
from megatron_alive.rollout.client import Client, ServersLost
from megatron_alive.rollout.servers import ATTEMPTS, Servers
from megatron_alive.selfplay.episode import Episode
from megatron_alive.selfplay.metrics import selfplay_metrics
from megatron_alive.selfplay.play import SelfPlay


@dataclass(frozen=True)
class Batch:
    samples: list[Sample]
    documents: int = 0  # taken from the corpus
    episodes: list[Episode] = field(default_factory=list)
    metrics: Metrics = field(default_factory=dict)


class Source(Protocol):
    def publish(self, step: int) -> None:
        """The trainer now has the weights that follow this step."""

    def gather(self, progress: Progress) -> Batch:
        """For the step after `progress`."""


class Replay:
    def __init__(self, config: Config, inputs: Inputs) -> None:
        self._run, self._vocabulary = Path(config.run.replay), inputs.model.vocabulary

    def publish(self, step: int) -> None:
        pass

    def gather(self, progress: Progress) -> Batch:
        return Batch(read_samples(sample_file(self._run, progress.step + 1), self._vocabulary))


class Live:
    def __init__(
        self, config: Config, inputs: Inputs, actors: ActorGroup, servers: Servers, check: Callable[[], None]
    ) -> None:
        assert inputs.prompts and inputs.corpus
        self._config, self._actors, self._servers, self._check = config, actors, servers, check
        self._prompts, self._corpus, self._context = inputs.prompts, inputs.corpus, inputs.context

    def publish(self, step: int) -> None:
        self._version = str(step)
        self._servers.update(lambda destination: self._actors.call("publish", destination, self._version)[0])

    def gather(self, progress: Progress) -> Batch:
        documents = self._corpus.documents(progress.documents, self._config.selfplay.documents_per_step)
        for attempt in range(ATTEMPTS):
            if attempt:
                self.publish(progress.step)
            try:
                episodes, cached = asyncio.run(self._play(documents, progress.step + 1))
            except ServersLost:
                continue
            samples = [sample for index, episode in enumerate(episodes) for sample in episode.samples(index)]
            return Batch(samples, len(documents), episodes, selfplay_metrics(episodes) | {"tokens/cached": cached})
        url, reason = next(iter(self._servers.lost.items()))
        raise ServerError(
            f"Every server was lost {ATTEMPTS} times in one step. The last time at {url}, {reason}. See logs/."
        )

    async def _play(self, documents: list[str], step: int) -> tuple[list[Episode], int]:
        config = self._config
        client = Client(self._servers.urls, self._version, config.rollout.max_requests, config.rollout.timeout_seconds)
        self._servers.lost = client.lost
        async with client:
            selfplay = SelfPlay(config.selfplay, self._prompts, client.generate, self._context)
            playing = asyncio.create_task(selfplay.play(documents, config.run.seed, step))
            try:
                while not (await asyncio.wait([playing], timeout=0.25))[0]:
                    self._check()
                    self._actors.check()
                return playing.result(), client.cached_tokens
            finally:
                others = asyncio.all_tasks() - {asyncio.current_task()}
                for task in others:
                    task.cancel()
                await asyncio.gather(*others, return_exceptions=True)
