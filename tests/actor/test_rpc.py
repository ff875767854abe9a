"""The driver's socket, which unpickles what its peers send."""

import pickle
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from itertools import count, islice, repeat
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client

import pytest

from megatron_alive.actor.control import rpc
from megatron_alive.actor.control.rpc import RankConnections
from megatron_alive.actor.messages import Heartbeat
from megatron_alive.base.errors import RankError
from megatron_alive.base.key import run_key
from megatron_alive.base.stop import Stop


class CreatesAFile:
    """When it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.fixture
def driver():
    with closing(RankConnections("127.0.0.1", world_size=1, timeout=60, stop=Stop())) as connections:
        connections.accepting = threading.Thread(target=connections.accept_all, args=(int, int), daemon=True)
        connections.accepting.start()
        yield connections


def assert_the_real_rank_gets_in(driver):
    assert driver.accepting.is_alive()
    with Client(driver.address, authkey=run_key().encode()) as rank:
        rank.send(0)
        driver.accepting.join(60)
        rank.send("the reply")
        assert driver.call("command", 7) == ["the reply"]
        assert rank.recv() == ("command", (7,))


def test_a_peer_with_a_wrong_key_is_refused(driver):
    with pytest.raises(AuthenticationError):
        Client(driver.address, authkey=b"a wrong key")
    assert_the_real_rank_gets_in(driver)


def test_nothing_is_unpickled_from_a_peer_that_skips_the_challenge(driver, tmp_path):
    with Client(driver.address) as peer:
        peer.recv_bytes()  # the challenge
        peer.send_bytes(pickle.dumps(CreatesAFile(tmp_path / "a")))
        with pytest.raises((EOFError, OSError)):
            while True:
                peer.recv_bytes()
    assert not (tmp_path / "a").exists()
    assert_the_real_rank_gets_in(driver)


def test_a_silent_peer_holds_up_no_rank(driver):
    with socket.create_connection(driver.address):
        assert_the_real_rank_gets_in(driver)


@contextmanager
def two_ranks(timeout, stop):
    """Yields the driver's end, and the ends of two ranks that have sent no heartbeat yet."""
    with closing(RankConnections("127.0.0.1", 2, timeout, stop)) as driver, ThreadPoolExecutor() as pool:
        accepted = pool.submit(driver.accept_all, int, int)
        ranks = [Client(driver.address, authkey=run_key().encode()) for _ in range(2)]
        for number, rank in enumerate(ranks):
            rank.send(number)
        accepted.result()
        yield driver, ranks


def work(rank, seconds, progress):
    """Sends heartbeats for so long, each with the next count of progress, and then a reply."""

    def run():
        with suppress(OSError):
            for done in islice(progress, round(seconds * 20)):
                rank.send(Heartbeat(done))
                time.sleep(0.05)
            rank.send("done")

    threading.Thread(target=run, daemon=True).start()


@pytest.fixture
def short_beats(monkeypatch):
    monkeypatch.setattr(rpc, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(rpc, "SILENCE_WHEN_STOPPING_SECONDS", 1)


def test_a_long_command_is_no_hang_while_any_rank_makes_progress(short_beats):
    with two_ranks(1, Stop()) as (driver, (first, second)):
        work(first, 2.5, count())
        work(second, 2.5, repeat(0))  # as a later stage of a pipeline waits
        assert driver.call("step") == ["done", "done"]


def test_a_rank_that_lives_but_makes_no_progress_is_named(short_beats):
    with two_ranks(1, Stop()) as (driver, (first, second)):
        work(first, 60, repeat(0))
        second.send("done")
        work(second, 60, repeat(0))
        with pytest.raises(RankError, match=r"^Rank 0 made no progress in `step` for 1 s \(actor.timeout_seconds"):
            driver.call("step")
        with pytest.raises(RankError, match="no progress in `step`"):  # It is not sent, and so not waited for.
            driver.call("save")


@pytest.mark.parametrize(("timeout", "ends_at", "reason"), [(1, None, "actor.timeout_seconds"), (900, 1, "stopping")])
def test_a_silent_rank_is_named_and_does_not_hold_up_a_stop(short_beats, timeout, ends_at, reason):
    with two_ranks(timeout, Stop(ends_at)) as (driver, (first, _)):
        work(first, 60, count())
        with pytest.raises(RankError, match=f"^Rank 1 gave no sign of life for 1 s .*{reason}"):
            driver.call("step", b"more than a socket holds" * 10**6)
