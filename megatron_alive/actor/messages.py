"""What passes between the driver and a rank."""

from collections import Counter
from dataclasses import dataclass

from megatron_alive.actor.packing import Row
from megatron_alive.base.errors import RunError, UserError

HEARTBEAT_SECONDS = 1.0


@dataclass(frozen=True)
class RankInfo:
    data_rank: int
    kernels: str
    allocated_bytes: dict[str, int]
    gpu_bytes: int  # what it holds, and what was free after loading; 0 on a CPU
    peak_flops: float
    gpu_name: str = ""  # empty on a CPU


@dataclass(frozen=True)
class MemoryUse:
    """The bytes of a rank's GPU."""

    room: int  # what it holds, and what is free
    peak: int  # of its tensors, since it was last told what to recompute

    @property
    def filled(self) -> float:
        return self.peak / self.room


@dataclass(frozen=True)
class Recomputation:
    """What a pipeline stage computes again in the backward pass, instead of keeping it."""

    layers: int  # the first so many
    logits: bool


@dataclass(frozen=True)
class Update:
    rows: list[Row]  # this rank's only
    tokens: int  # in all ranks' rows
    importance_weights: bool
    compared_rows: int  # So many come first. The others have no use for old or reference log-probabilities.


@dataclass(frozen=True)
class RankUpdate:
    grad_norm: float
    sums: Counter[str]  # empty, except on one rank of each data-parallel replica
    expert_load: dict[int, list[int]]


@dataclass(frozen=True)
class Failure:
    """A rank's reply to a command that raised."""

    when: float
    report: str = ""  # the traceback of an unexpected exception
    error: UserError | RunError | None = None  # or else one of ours, which the driver raises as it is
    shortage: str | None = None  # the line of the report which says that the GPU's memory ran out


@dataclass(frozen=True)
class Heartbeat:
    """A rank sends one every second, whatever it is doing."""

    progress: int  # rises for as long as its work advances


@dataclass(frozen=True)
class StopRequest:
    """Tells a rank that the run is stopping, so that it waits no longer for a silent server."""
