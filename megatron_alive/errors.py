"""The two kinds of failure that the command reports without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Something the user can mend: a setting, a file, a missing program. Exit status 2."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


class RunError(Exception):
    """A run could not go on: a server or a rank failed. Exit status 1."""


class ServerError(RunError):
    """The servers are beyond repair. The trainer is sound, and can still save."""


@contextmanager
def collecting(problems: list[str]) -> Iterator[None]:
    """Notes a mistake and goes on, so that the user hears of all of them at once."""
    try:
        yield
    except UserError as error:
        problems += error.problems
