"""The run's one producer of batches. It plays steps in the corpus's order, as far ahead as the lag may go."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Self

from megatron_alive.base.errors import ServersLost
from megatron_alive.base.stop import Stop
from megatron_alive.base.tasks import cancel_all, wait_with_checks
from megatron_alive.driver.policies import Policies
from megatron_alive.driver.resuming import Resumed
from megatron_alive.driver.sources import BatchSource, Progress
from megatron_alive.records.batch import Batch
from megatron_alive.records.folder import Budget


class Rollouts:
    """Step n starts once the servers hold the weights of step n − 1 − `max_staleness`, or later ones.

    A step always trains its own documents, so none is dropped for being slow, and their order never depends on timing.
    What goes wrong in a step that is played ahead is raised only when that step is taken.
    """

    def __init__(
        self, source: BatchSource, policies: Policies, max_staleness: int, budget: Budget, resumed: Resumed, stop: Stop
    ) -> None:
        self._source = source
        self._policies = policies
        self._max_staleness = max_staleness
        self._budget = budget
        self._stop = stop
        self._resumed_batch = resumed.ahead
        self._started: deque[asyncio.Future[Batch]] = deque()  # the steps that follow `progress`, in order
        self._started_at = self._ended_at = 0.0  # when a step last began to be gathered, and when one ended
        self.progress = resumed.progress

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Self]:
        self._policies.until_played = self._until_played
        async with self._source.opened(self._policies):
            if self._resumed_batch:
                self._started.append(asyncio.get_running_loop().create_future())
                self._started[0].set_result(self._resumed_batch)
                self._resumed_batch = None
            try:
                yield self
            finally:
                await self._drop_started()

    @property
    def is_over(self) -> bool:
        return self._budget.is_spent(self.progress.step, self.progress.generated)

    @property
    def ahead(self) -> Batch | None:
        """Returns the next step's batch if it has been played ahead to its end. A checkpoint keeps it."""
        if self._max_staleness and self._started and (following := self._started[0]).done():
            return None if following.cancelled() or following.exception() else following.result()
        return None

    @property
    def head_start(self) -> float:
        """Returns for how many seconds the next step has been played, if it is on-policy."""
        if self._max_staleness or not self._started:
            return 0.0
        return (self._ended_at if self._started[0].done() else time.monotonic()) - self._started_at

    def play_ahead(self) -> None:
        """Starts the steps that the published weights allow, so that the servers work during a save."""
        if self._source.needs_servers(self.progress.step + 1):
            self._start_steps()

    async def take(self) -> Batch:
        """Returns the next step's batch. It gives up if the run should stop or a rank has failed."""
        return await self._policies.despite_losses(self._wait_for_next, "in one step")

    def advance(self) -> None:
        """Counts the batch that was taken as trained."""
        batch = self._started.popleft().result()
        self.progress = self.progress.after(batch.documents, batch.metrics)

    async def publish(self) -> None:
        """Sends the actor's weights to the servers, unless the run is to stop."""
        self._stop.check()
        if self._source.needs_servers(self.progress.step + 1):
            await self._policies.publish(self.progress.step)
            if self._max_staleness:  # The servers then have work while the step is recorded too.
                self._start_steps()

    async def _wait_for_next(self) -> Batch:
        self._start_steps()
        try:
            return await wait_with_checks(self._started[0], self._check)
        except ServersLost:
            await self._drop_started()
            raise

    async def _until_played(self) -> None:
        """Waits until an on-policy step that has started ends, well or badly. A lagging one may be paused instead."""
        if self._started and not self._max_staleness:
            await wait_with_checks(asyncio.gather(*self._started, return_exceptions=True), self._check)

    def _check(self) -> None:
        self._stop.check()
        self._policies.check_ranks()

    def _start_steps(self) -> None:
        if self.is_over:
            return
        last = self.progress.step + 1
        if self._source.needs_servers(last):
            last = min(last + self._max_staleness, self._budget.steps)
        while self.progress.step + len(self._started) < last:
            self._started_at = time.monotonic()
            self._started.append(asyncio.create_task(self._gather(self.progress, list(self._started))))

    async def _gather(self, progress: Progress, earlier: list[asyncio.Future[Batch]]) -> Batch:
        """Gathers the step that follows `progress` and the `earlier` ones.

        Where a step takes as many documents as it turns out to need, the next must wait to know its first.
        """
        while earlier:
            step, batch = progress.step + 1, earlier.pop(0)
            documents = self._source.documents_in(step) or (await asyncio.shield(batch)).documents
            progress = replace(progress, step=step, documents=progress.documents + documents)
        start = time.monotonic()
        try:
            gathered = await self._source.gather(progress)
        finally:
            self._ended_at = time.monotonic()
        return replace(gathered, metrics=gathered.metrics | {"seconds/selfplay": self._ended_at - start})

    async def _drop_started(self) -> None:
        await cancel_all(self._started)
        self._started.clear()
