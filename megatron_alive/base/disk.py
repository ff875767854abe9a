"""Where the cache lies, and what to tell the user of a disk that is full or may not be written."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_alive.base.errors import DiskFullError

FULL = (errno.ENOSPC, errno.EDQUOT)
READ_ONLY = (errno.EACCES, errno.EROFS)


def cache_folder() -> Path:
    """Returns where the project keeps what it can make again: compiled kernels, the launcher, copies of corpora."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "megatron-alive"


def is_disk_full(error: Exception) -> bool:
    """safetensors has an error type of its own, and gives the system's error only in its message."""
    if isinstance(error, OSError):
        return error.errno in FULL
    return any(f"(os error {number})" in str(error) for number in FULL)


@contextmanager
def explaining_a_full_disk(what_failed: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_disk_full(error):
            raise
        raise DiskFullError(
            f"{what_failed}: the disk is full, at {folder}. Earlier checkpoints are intact. "
            "Free some space, and run the same command."
        ) from None


def describe_disk_error(error: OSError) -> str:
    """Words an error that is in FULL or READ_ONLY."""
    cause = f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if error.errno in FULL:
        return f"{cause} Free some space, and run the same command."
    path, cache = Path(error.filename or "").absolute(), cache_folder()
    if error.filename and (path.is_relative_to(cache) or cache.is_relative_to(path)):
        return f"{cause} Compiled kernels and the launcher are kept there. Set XDG_CACHE_HOME to a writable folder."
    return f"{cause} Choose a folder that you may use, or change this one's permissions."
