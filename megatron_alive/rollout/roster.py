"""Which of a model's servers may be asked, why the others were lost, and how long they have had work."""

import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class Roster:
    """A pool and its clients all consult the one roster. The pool may do so from another thread."""

    def __init__(self, urls: Iterable[str] = ()) -> None:
        self.serving = tuple(urls)
        self.lost: dict[str, str] = {}  # by URL, the reason
        self.is_paused = False
        # By URL, when it last answered any client. One client's requests may rightly wait behind another's.
        self.answered_at: dict[str, float] = {}
        self._lock = threading.Lock()
        self._in_flight: Counter[str] = Counter()
        self._busy_since: dict[str, float] = {}
        self._busy_before = 0.0

    def admit(self, urls: Iterable[str]) -> None:
        """Opens these servers to requests, except any that have been lost meanwhile."""
        with self._lock:
            self.serving = tuple(url for url in urls if url not in self.lost)

    def mark_lost(self, url: str, reason: str) -> None:
        with self._lock:
            self.lost.setdefault(url, reason)
            self.serving = tuple(other for other in self.serving if other != url)

    def take_losses(self) -> dict[str, str]:
        """Returns the losses and forgets them. Those servers stay closed until they are admitted again."""
        with self._lock:
            losses, self.lost = self.lost, {}
        return losses

    @contextmanager
    def pausing(self) -> Iterator[None]:
        """Tells the clients that the servers are taking weights, so that their silence is no hang."""
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False

    @contextmanager
    def asking(self, url: str) -> Iterator[None]:
        """Counts the server as busy for as long as a request is in flight to it."""
        self._busy_since.setdefault(url, time.monotonic())
        self._in_flight[url] += 1
        try:
            yield
            self.answered_at[url] = time.monotonic()
        finally:
            self._in_flight[url] -= 1
            if not self._in_flight[url]:
                self._busy_before += time.monotonic() - self._busy_since.pop(url)

    def busy_seconds(self) -> float:
        """Returns the time for which each server has had any request so far, summed over the servers."""
        now = time.monotonic()
        return self._busy_before + sum(now - since for since in self._busy_since.values())
