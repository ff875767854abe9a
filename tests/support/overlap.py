"""Notes what a run's loop does in which order, and makes one thing wait for another."""

import asyncio
import time

from megatron_alive.actor.control.group import RankGroup
from megatron_alive.driver.actor import Actor
from megatron_alive.driver.checkpoints import Checkpoints
from megatron_alive.driver.periodic_eval import PeriodicEvaluation
from megatron_alive.driver.policies import Policy
from megatron_alive.driver.selfplay_source import SelfPlaySource

# Only a wait that would never end takes so long.
PATIENCE_SECONDS = 60


class Events:
    """An event is a name such as `play 2 began` or `save 1 ended`.

    `needs` maps an event to those without which it does not happen, so a run that does not overlap them fails. `at`
    maps one to a function that is called then. The ranks write a save between `save N began` and `save N ended`.
    """

    def __init__(self, monkeypatch, needs=None, at=None):
        self.seen, self.needs, self.at = [], needs or {}, at or {}
        self._in_loop(monkeypatch, SelfPlaySource, "gather", lambda _, progress: f"play {progress.step + 1}")
        self._in_loop(monkeypatch, PeriodicEvaluation, "_answer", lambda _, _set, step: f"evaluation {step}")
        self._in_thread(monkeypatch, Actor, "train", lambda _, _samples, step: f"update {step}")
        self._in_thread(monkeypatch, Policy, "send_weights", lambda _, step: f"sync {step}")
        self._in_thread(monkeypatch, Checkpoints, "export_best", lambda _, step, _answers: f"best {step}")
        self._in_thread(monkeypatch, RankGroup, "save", lambda _, folder, _all: f"save {_step_of(folder)}")

    def are_in_order(self, *events):
        following = iter(self.seen)
        return all(event in following for event in events)

    def _waits(self, event):
        """Yields for as long as the event must wait, and then notes it."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while lacking := set(self.needs.get(event, ())) - set(self.seen):
            assert time.monotonic() < deadline, f"{event} waited in vain for {lacking}, after {self.seen}"
            yield 0.01
        self.seen.append(event)
        self.at.pop(event, lambda: None)()

    def _in_loop(self, monkeypatch, owner, name, describe):
        real = getattr(owner, name)

        async def happen(event):
            for seconds in self._waits(event):
                await asyncio.sleep(seconds)

        async def noted(*arguments):
            await happen(f"{describe(*arguments)} began")
            try:
                return await real(*arguments)
            finally:
                await happen(f"{describe(*arguments)} ended")

        monkeypatch.setattr(owner, name, noted)

    def _in_thread(self, monkeypatch, owner, name, describe):
        real = getattr(owner, name)

        def happen(event):
            for seconds in self._waits(event):
                time.sleep(seconds)

        def noted(*arguments):
            happen(f"{describe(*arguments)} began")
            result = real(*arguments)
            happen(f"{describe(*arguments)} ended")
            return result

        monkeypatch.setattr(owner, name, noted)


def _step_of(unfinished):
    return int(unfinished.name.removeprefix(".step_").removesuffix(".partial"))
