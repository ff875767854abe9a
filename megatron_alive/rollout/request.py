"""What is asked of the servers: a completion, or to take new weights."""

from dataclasses import dataclass
from pathlib import Path

from megatron_alive.objective.samples import Ids, Logprobs


@dataclass(frozen=True)
class Request:
    prompt_ids: Ids
    max_tokens: int
    temperature: float
    seed: int
    stop_ids: tuple[int, ...] = ()
    stop_texts: tuple[str, ...] = ()
    affinity: int = 0  # requests with the same value go to the same server, whose prefix cache then hits


@dataclass(frozen=True)
class Completion:
    ids: Ids  # with the token that stopped it
    logprobs: Logprobs
    cut_off: bool


@dataclass(frozen=True)
class Destination:
    urls: tuple[str, ...]
    restarts: int  # so that a server that came back at its old address is joined again
    transport: str
    bucket_bytes: float
    folder: Path  # where buckets wait as files; the servers must see it too
    timeout: float
