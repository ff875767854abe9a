"""What is asked of the servers: a completion, or to take new weights."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from megatron_alive.objective.samples import Ids, Logprobs, Routes

# vLLM refuses a request with more. `Completion.stopped_at` applies the others.
SERVER_STOP_TEXTS = 4


@dataclass
class Affinity:
    """Requests that share one go to the same server, whose prefix cache then hits. The first of them settles which."""

    url: str | None = None


@dataclass(frozen=True)
class Request:
    prompt_ids: Ids
    max_tokens: int
    temperature: float
    seed: int
    stop_ids: tuple[int, ...] = ()
    stop_texts: tuple[str, ...] = ()
    top_p: float = 1.0  # It narrows which tokens are sampled, and changes none of their log-probabilities.
    affinity: Affinity = field(default_factory=Affinity)
    wants_logprobs: bool = True
    wants_routes: bool = False
    priority: int = 0  # Of the requests that wait for a busy server, the lowest goes first.
    # The weights that may answer, if it matters: by the name that the servers know, the step that they follow.
    versions: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Completion:
    ids: Ids  # with the token that stopped it
    logprobs: Logprobs  # empty unless they were asked for
    cut_off: bool
    versions: Ids | None = None  # for each token, the step whose weights sampled it, if the request named versions
    routes: Routes | None = None  # if they were asked for: of the prompt, and all but the last of these tokens
    server: str = ""
    cached_tokens: int = 0  # of the prompt

    def stopped_at(self, stop_texts: Sequence[str], decode: Callable[[Sequence[int]], str]) -> "Completion":
        """Returns this cut after the first token that completes any stop text, as if the server had known them all."""
        unsent = stop_texts[SERVER_STOP_TEXTS:]
        ids = self.ids.tolist()

        def has_stopped(length: int) -> bool:
            text = decode(ids[:length])
            return any(stop in text for stop in unsent)

        if not (unsent and has_stopped(len(ids))):
            return self
        length = bisect_left(range(len(ids)), True, key=has_stopped)
        return replace(
            self,
            ids=self.ids[:length],
            logprobs=self.logprobs[:length],
            cut_off=False,
            versions=None if self.versions is None else self.versions[:length],
            routes=None if self.routes is None else self.routes[: len(self.routes) - len(ids) + length],
        )


@dataclass(frozen=True)
class Destination:
    """The servers that a weight sync goes to, and how it gets there."""

    urls: tuple[str, ...]
    restarts: int  # so that a server that came back at its old address is joined again
    transport: str
    bucket_bytes: float
    folder: Path  # where buckets wait as files; the servers must see it too
    timeout: float
    are_waking: bool = False  # They have slept, and get their cache back only after the weights.
