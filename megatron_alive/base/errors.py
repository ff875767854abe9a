"""The failures that the command reports without a traceback."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class UserError(Exception):
    """Reports something that the user can correct, such as a setting, a file or a missing program. Exit status 2."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


class PluginError(UserError):
    """A user's function or pattern failed during self-play. The actor is unharmed, so the run saves before it stops."""

    def __init__(self, problem: str, arguments: Sequence[object] = ()) -> None:
        super().__init__(problem)
        self.arguments = arguments  # those that the function was given


class RunError(Exception):
    """A run could not go on. Exit status 1."""


class RankError(RunError):
    """A rank of the actor failed or died, so nothing more can be trained or saved."""


class OutOfMemory(RankError):
    """A rank's GPU is full. Its peers may be waiting for it in a collective, so none of the ranks is of further use."""

    def __init__(self, rank: int, event: str) -> None:
        super().__init__(
            f"{event}\nLower actor.row_tokens, set optimizer.offload=true, or spread the model over more GPUs: "
            "`alive plan --gpus N` finds layouts that fit."
        )
        self.rank = rank
        self.event = event


class MustRestart(RankError):
    """The ranks ran out of memory, and new ones will need less. A training run starts those by itself."""


class DiskFullError(RunError):
    """A checkpoint did not fit on its disk."""


class ServerError(RunError):
    """The servers or an endpoint failed for good. The actor is unharmed, so the run saves before it stops."""


class GaveUp(RunError):
    """The run is learning nothing, or getting worse. It saves before it stops, and its job is not requeued."""


class ServersLost(Exception):
    """Every server has failed during some requests. The caller may restart them and try again."""


class Interrupted(Exception):
    """A signal or the job's time limit stops the run before its last step. The run saves first."""

    def __init__(self, reason: str, status: int) -> None:
        super().__init__(reason)
        self.status = status


@contextmanager
def collecting(problems: list[str]) -> Iterator[None]:
    """Adds a UserError's problems to the list and goes on, so that the user hears of all mistakes at once."""
    try:
        yield
    except UserError as error:
        problems += error.problems
