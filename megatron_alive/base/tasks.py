"""Helps with work on an event loop: waiting for many tasks, looking out for a reason to stop, and heavy calls."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

POLL_SECONDS = 0.25
# The tokenizer works without Python's lock. More threads than this would only queue for the lock in between.
MOST_THREADS = 8
_threads = ThreadPoolExecutor(min(MOST_THREADS, len(os.sched_getaffinity(0))), "alive-text")


async def off_the_loop[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Calls a function in another thread, so that the event loop can meanwhile keep the servers busy."""
    return await asyncio.get_running_loop().run_in_executor(_threads, function, *arguments)


async def gather_all[Result](awaitables: Iterable[Awaitable[Result]]) -> list[Result]:
    """Returns all the results in order. Unlike `asyncio.gather`, it ends the others when one fails."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        await cancel_all(tasks)
        raise


async def cancel_all(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Cancels the tasks, and waits until they have cleaned up."""
    tasks = list(tasks)
    for task in tasks:
        is_cleaning_up = isinstance(task, asyncio.Task) and task.cancelling()
        if not is_cleaning_up:
            task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def wait_with_checks[Result](task: asyncio.Future[Result], check: Callable[[], None]) -> Result:
    """Returns the task's result, and meanwhile calls `check`. If that raises, the task goes on."""
    while True:
        done, _ = await asyncio.wait([task], timeout=POLL_SECONDS)
        if done:
            return task.result()
        check()


async def run_with_checks[Result](work: Coroutine[Any, Any, Result], check: Callable[[], None]) -> Result:
    """Does the work, and meanwhile calls `check`. If that raises, the work is cancelled."""
    task = asyncio.create_task(work)
    try:
        return await wait_with_checks(task, check)
    finally:
        await cancel_all([task])


async def in_thread[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Makes a call that waits for other processes, such as an update, while the event loop runs on.

    `asyncio.to_thread` would hold up a second Ctrl-C until the call ends.
    """
    return await asyncio.wrap_future(_in_daemon_thread(partial(function, *arguments), nullcontext()))


class DaemonThreads(ThreadPoolExecutor):
    """Runs as many calls at once as Python's pool does, but neither a closing loop nor Python's exit waits for them."""

    def __init__(self) -> None:
        super().__init__()
        self._slots = threading.Semaphore(self._max_workers)

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        return _in_daemon_thread(partial(function, *arguments, **options), self._slots)


def _in_daemon_thread[Result](function: Callable[[], Result], slot: AbstractContextManager[object]) -> Future[Result]:
    outcome: Future[Result] = Future()

    def call() -> None:
        with slot:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(function())
                except BaseException as error:
                    outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return outcome
