"""Where a step's batch comes from. This has the interface and the source for a replay; self-play has its own module."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from megatron_alive.driver.inputs import ModelInputs
from megatron_alive.records.batch import Batch
from megatron_alive.records.folder import RunFolder
from megatron_alive.records.samples import check_routes, read_samples
from megatron_alive.selfplay.trust import Evidence


@dataclass(frozen=True)
class Progress:
    """How far a run has come. With `run.seed`, this settles the documents and sampling seeds of every later step."""

    step: int = 0
    documents: int = 0  # taken from the corpus
    evidence: Evidence = field(default_factory=Evidence)  # on the reviewer, from the steps that have been trained


class BatchSource(ABC):
    """It is opened once for a run, and may then gather several steps at the same time."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        return None

    def needs_servers(self, step: int) -> bool:
        """Tells whether this step is played with the actor's weights. Only such steps are gathered ahead."""
        return False

    def documents_in(self, step: int) -> int | None:
        """Returns how many documents a step takes from the corpus, if that is known before it is gathered."""
        return None

    @abstractmethod
    async def gather(self, progress: Progress) -> Batch:
        """Returns the batch for the step after `progress`. It may raise ServersLost."""


class RecordedSource(BatchSource):
    def __init__(self, recording: RunFolder, models: Sequence[ModelInputs]) -> None:
        self._recording = recording
        self._models = models

    async def gather(self, progress: Progress) -> Batch:
        file = self._recording.samples_file(progress.step + 1)
        samples = read_samples(file, max(inputs.architecture.vocabulary for inputs in self._models))
        for inputs in self._models:
            if inputs.model.config.actor.replays_sampler_routes(inputs.architecture.experts):
                check_routes(file, [s for s in samples if s.term in inputs.model.terms], inputs.architecture)
        return Batch(samples)
