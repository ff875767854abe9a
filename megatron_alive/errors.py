"""The two kinds of failure that the command reports without a traceback."""


class UserError(Exception):
    """Something the user can mend: a setting, a file, a missing program. Exit status 2."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


class RunError(Exception):
    """A run could not go on: a server or a rank failed. Exit status 1."""


class ServerError(RunError):
    """The servers are beyond repair. The trainer is sound, and can still save."""
