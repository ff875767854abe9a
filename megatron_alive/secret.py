"""The run's key, which guards the servers' routes and the driver's socket."""

import os
import secrets

VARIABLE = "ALIVE_KEY"


def run_key() -> str:
    """Made on first use. It travels in the environment only, never in a command line, config or log."""
    if not os.environ.get(VARIABLE):
        os.environ[VARIABLE] = secrets.token_urlsafe(32)
    return os.environ[VARIABLE]


def authorization() -> dict[str, str]:
    return {"Authorization": f"Bearer {run_key()}"}
