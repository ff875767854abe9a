"""Where a step's batch comes from: the interface, and a replay. Self-play and the staged warm-up have their own."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from megatron_alive.config.schema import ActorConfig
from megatron_alive.driver.inputs import ModelInputs
from megatron_alive.driver.policies import Policies
from megatron_alive.objective.samples import Metrics
from megatron_alive.records.batch import Batch
from megatron_alive.records.folder import RunFolder, generated_tokens
from megatron_alive.records.samples import check_routes, read_samples
from megatron_alive.selfplay.trust import Evidence


@dataclass(frozen=True)
class Progress:
    """How far a run has come. With `run.seed`, this settles the documents and sampling seeds of every later step."""

    step: int = 0
    documents: int = 0  # taken from the corpus
    evidence: Evidence = field(default_factory=Evidence)  # on the reviewer, from the steps that have been trained
    generated: float = 0  # tokens, by those steps

    def after(self, documents: int, metrics: Metrics) -> "Progress":
        """Returns the progress once one more step has been trained."""
        generated = self.generated + generated_tokens(metrics)
        return Progress(self.step + 1, self.documents + documents, self.evidence.after(metrics), generated)


class BatchSource(ABC):
    """A run chooses one. While it is open, it may gather several steps at the same time."""

    def check(self, after_step: int) -> None:
        """Raises if the steps after this one could not be gathered. The run has not taken any GPU by then."""
        return None

    @asynccontextmanager
    async def opened(self, policies: Policies) -> AsyncIterator[None]:
        yield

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
    def __init__(self, recording: RunFolder, models: Sequence[ModelInputs], settings: ActorConfig) -> None:
        self._recording = recording
        self._models = models
        self._settings = settings

    async def gather(self, progress: Progress) -> Batch:
        file = self._recording.samples_file(progress.step + 1)
        samples = read_samples(file, max(inputs.architecture.vocabulary for inputs in self._models))
        for inputs in self._models:
            if self._settings.replays_sampler_routes(inputs.architecture.experts):
                check_routes(file, [s for s in samples if s.term in inputs.model.terms], inputs.architecture)
        return Batch(samples)
