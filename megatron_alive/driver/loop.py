"""The training loop. Whenever it awaits, `rollouts` goes on playing the steps that have started."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from megatron_alive.base.errors import GaveUp, Interrupted, RankError
from megatron_alive.base.stop import Stop
from megatron_alive.base.tasks import cancel_all, in_thread
from megatron_alive.base.terminal import say, warn
from megatron_alive.driver.checkpoints import Checkpoints
from megatron_alive.driver.periodic_eval import PeriodicEvaluation
from megatron_alive.driver.policies import Policies
from megatron_alive.driver.rollouts import Rollouts
from megatron_alive.objective.samples import Metrics
from megatron_alive.records.recorder import Recorder


@dataclass(frozen=True)
class Loop:
    rollouts: Rollouts
    policies: Policies
    recorder: Recorder
    checkpoints: Checkpoints
    evaluation: PeriodicEvaluation
    stop: Stop
    saves_at_any_end: bool = True

    async def run(self) -> None:
        """Takes the steps that are left."""
        async with self.rollouts.opened() as rollouts, self._saving_at_any_end():
            if not rollouts.is_over:
                await rollouts.publish()
            rollouts.play_ahead()
            await self.evaluation.record(await self.evaluation.answer(rollouts.progress.step, rollouts.is_over))
            while not rollouts.is_over:
                self.stop.check_before_step()
                await self.take_step(rollouts.progress.step + 1)
                await self.save_and_measure(rollouts.progress.step)

    async def export(self) -> None:
        async with self._saving_at_any_end():
            await in_thread(self.checkpoints.export, self.rollouts.progress.step)

    @asynccontextmanager
    async def _saving_at_any_end(self) -> AsyncIterator[None]:
        """Whatever stops the run, the last trained step is saved first if the ranks still hold it, and it is sound."""
        try:
            yield
        except BaseException as error:
            progress = self.rollouts.progress
            can_save = self.policies.can_save and not isinstance(error, RankError)
            if self.saves_at_any_end and can_save and not self.stop.is_impatient:
                if isinstance(error, Interrupted):
                    say(f"Saving step {progress.step} and stopping: {error}.")
                try:
                    await self.checkpoints.save(progress, self.rollouts.ahead)
                except Exception as failure:
                    if isinstance(error, Interrupted):
                        raise
                    warn(f"Step {progress.step} could not be saved: {failure}")
            raise

    async def save_and_measure(self, step: int) -> None:
        """Saves and scores what is due, and gives up on a run that learns nothing or makes the model worse.

        The next step is played meanwhile. Only its update waits, so neither needs a copy of this step's weights.
        """
        rollouts, cause = self.rollouts, self.recorder.lost_patience()
        if not cause:
            rollouts.play_ahead()
        answering = asyncio.create_task(self.evaluation.answer(step, is_last=rollouts.is_over or bool(cause)))
        try:  # A failed save ends the evaluation, but a failed evaluation waits for the save.
            await self.checkpoints.after_step(rollouts.progress, rollouts.ahead, rollouts.is_over)
            await self.evaluation.record(await answering)
        finally:
            await cancel_all([answering])
        if not rollouts.is_over:
            cause = cause or self.evaluation.decline(step)
        if cause:
            raise GaveUp(f"The run has stopped after step {step}. {cause}")

    async def take_step(self, step: int) -> None:
        """Self-play, the update, and publishing: the paper's Figure 1."""
        clock = StepClock(self.policies, self.rollouts.head_start)
        batch = await self.rollouts.take()
        clock.lap("wait")
        metrics = batch.metrics | await self.policies.train(batch.samples, step, batch.probe)
        clock.lap("update")
        self.rollouts.advance()
        self.policies.count_step()
        try:
            if reason := self.policies.reason_to_stop():
                raise GaveUp(f"Step {step}: {reason}")
            await self.rollouts.publish()
        finally:  # The step is trained, so it is recorded even if no server takes its weights.
            clock.lap("publish")
            self.stop.step_seconds = clock.seconds
            self.recorder.record_step(step, metrics | clock.metrics(), batch)


class StepClock:
    """Says where a step's time goes, from when it is made, and what all the models' updates computed in it.

    Handing the GPUs over counts apart, in any phase. The `head_start` is the seconds for which the servers have played
    the step already. It counts as waiting, so that a step seems no shorter for following a save.
    """

    def __init__(self, policies: Policies, head_start: float) -> None:
        self._policies = policies
        self._head_start = head_start
        self._start = self._lap_start = time.monotonic() - head_start
        self._busy_before = self._servers_busy_seconds()
        self._flops_before = self._update_flops()
        self._switched_before = policies.switch_seconds
        self._seconds = {"switch": 0.0}

    def lap(self, phase: str) -> None:
        """Ends a phase, which began when the one before it ended."""
        now, switched = time.monotonic(), self._policies.switch_seconds
        switching = switched - self._switched_before
        self._seconds[phase] = now - self._lap_start - switching
        self._seconds["switch"] += switching
        self._lap_start, self._switched_before = now, switched

    @property
    def seconds(self) -> float:
        return self._lap_start - self._start

    def metrics(self) -> Metrics:
        metrics: Metrics = {f"seconds/{phase}": seconds for phase, seconds in self._seconds.items()}
        metrics |= {"seconds/step": self.seconds, "idle/trainer": self._seconds["wait"] / self.seconds}
        metrics["flops/update"] = float(self._update_flops() - self._flops_before)  # It outgrows 64 bits.
        if servers := sum(policy.servers.size for policy in self._policies.all):
            busy = self._head_start + (self._servers_busy_seconds() - self._busy_before) / servers
            metrics["idle/servers"] = max(0.0, 1 - busy / self.seconds)
        return metrics

    def _update_flops(self) -> int:
        return sum(policy.actor.flops for policy in self._policies.all if policy.actor)

    def _servers_busy_seconds(self) -> float:
        return sum(policy.servers.roster.busy_seconds() for policy in self._policies.all)
