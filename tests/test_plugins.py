"""A user's functions: they are loaded once, and can neither hang a run nor pass for its own cancelling."""

import asyncio
import multiprocessing
import os
import re
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import pytest

from megatron_alive.base.errors import Interrupted, PluginError
from megatron_alive.base.plugins import call_plugin, load_plugin
from megatron_alive.base.stop import Stop
from megatron_alive.base.tasks import gather_all
from megatron_alive.base.watchdog import WATCHDOG


def sleeps():
    time.sleep(10**6)


def backtracks():
    re.match(r"(a+)+$", "a" * 99 + "b")


def swallows_everything():
    while True:
        try:  # noqa: SIM105
            time.sleep(10**6)
        except:  # noqa: E722
            pass


async def waits():
    await asyncio.Event().wait()


async def blocks_the_loop():
    threading.Event().wait()


async def waits_for_a_thread():
    await asyncio.to_thread(threading.Event().wait)


def a_steps_calls(function):
    return asyncio.run(gather_all(call_plugin("The reward", function) for _ in range(50)))


@pytest.mark.parametrize(
    "function", [sleeps, backtracks, swallows_everything, waits, blocks_the_loop, waits_for_a_thread]
)
def test_a_function_that_hangs_is_ended_and_named(monkeypatch, function):
    monkeypatch.setattr(WATCHDOG, "seconds", 0.1)
    with pytest.raises(PluginError, match=r"The reward has not returned in 0.1 s \(run.function_seconds\)"):
        a_steps_calls(function)


@pytest.mark.parametrize("hang", [sleeps, backtracks])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_is_acknowledged_and_ends_a_function_that_hangs(capfd, number, hang):
    def signalled():
        os.kill(os.getpid(), number)
        hang()

    with Stop(), pytest.raises(Interrupted, match=number.name):
        a_steps_calls(signalled)
    assert f"Got {number.name}" in capfd.readouterr().err


def test_calls_that_wait_for_each_other_are_not_overdue_while_some_end(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(
        "megatron_alive.base.watchdog.time", type("", (), {"monotonic": lambda: clock[0], "sleep": time.sleep})
    )
    monkeypatch.setattr(WATCHDOG, "seconds", 0.01)
    one_at_a_time = asyncio.Lock()

    async def queued():
        async with one_at_a_time:
            await asyncio.sleep(0.002)
            clock[0] += 0.009
        return 1

    assert sum(a_steps_calls(queued)) == 50


def test_a_function_may_use_an_alarm_of_its_own():
    assert set(a_steps_calls(lambda: signal.signal(signal.SIGALRM, signal.SIG_DFL))) == {signal.SIG_DFL}


def test_a_cancellation_that_a_function_leaks_is_its_own_fault():
    async def leaks():
        inner = asyncio.ensure_future(asyncio.sleep(9))
        inner.cancel()
        await inner

    with pytest.raises(PluginError, match=r"(?s)raised CancelledError.*in leaks"):
        a_steps_calls(leaks)


def test_a_file_is_loaded_once_under_a_name_that_a_child_process_can_import(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "two-of-mine.py").write_text("def first(): return 1\ndef second(): return 2\n")
    first, second = load_plugin("two-of-mine.py:first"), load_plugin(f"{tmp_path}/./two-of-mine.py:second")
    assert first.__globals__ is second.__globals__
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(first).result() == 1


def test_a_file_with_the_name_of_a_module_does_not_replace_that(tmp_path):
    (tmp_path / "json.py").write_text("def mine(): return 1\n")
    assert load_plugin(f"{tmp_path}/json.py:mine")() == 1
    assert hasattr(__import__("json"), "dumps")
