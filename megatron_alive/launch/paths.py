"""The paths and files in a run's settings, as a job on other machines will need them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from megatron_alive.config.keys import map_paths
from megatron_alive.config.schema import Config
from megatron_alive.config.traits import Trait
from megatron_alive.config.variants import Resolved
from megatron_alive.corpus.files import BUILT_IN, hub_name
from megatron_alive.launch.cluster import Mount


def with_absolute_paths(config: Config) -> Config:
    def absolute(_key: str, path: str, kind: Trait) -> str:
        return str(Path(path).expanduser().absolute()) if _is_on_disk(path, kind) else path

    return map_paths(config, absolute)


def disk_paths(config: Config) -> dict[str, str]:
    """Returns every path on a disk, by the key of its setting."""
    paths: dict[str, str] = {}
    map_paths(config, lambda key, path, kind: paths.setdefault(key, path) if _is_on_disk(path, kind) else path)
    return paths


def _is_on_disk(path: str, kind: Trait) -> bool:
    """A model or data may have a name on the hub instead."""
    if kind is Trait.MODEL:
        return path.startswith("/") or Path(path).expanduser().exists()
    return kind is Trait.FOLDER or (path not in ("", *BUILT_IN) and not hub_name(path))


def plugin_files(run: Resolved) -> dict[str, Path]:
    """Returns the file that each of the user's functions would lie in, by what its name has before the colon."""
    files = {}
    for location in (name.rpartition(":")[0] for name, _ in run.functions):
        file = location if location.endswith(".py") else f"{location.replace('.', '/')}.py"
        files[location] = Path(file).expanduser()
    return files


def missing_plugins(run: Resolved) -> list[str]:
    """Returns a problem for each file that a job will lack. An absolute path or a module may exist on the cluster."""
    return [
        f"There is no file {location}, which a setting names a function in."
        for location, file in plugin_files(run).items()
        if location.endswith(".py") and not file.is_absolute() and not file.is_file()
    ]


def is_seen(path: str, mounts: Sequence[str], to_write: bool = False) -> bool:
    """Tells whether a container with these mounts has the path, at the same place."""
    suitable = [mount for mount in map(Mount.parse, mounts) if mount.is_writable or not to_write]
    return any(mount.outside == mount.inside and Path(path).is_relative_to(mount.inside) for mount in suitable)


def unmounted_paths(paths: dict[str, str], mounts: Sequence[str]) -> Iterator[str]:
    """Yields a problem for each path that the container cannot read or write. What it writes elsewhere is lost."""
    for key, path in paths.items():
        if key == "data.cache" and path.startswith(paths["run.dir"]):
            continue
        # A hub model's files are links to a folder two levels up.
        if not is_seen(path.partition("/snapshots/")[0], mounts):
            advice = "Add a folder above it to mounts, as folder:folder."
            yield f"{key} is {path!r}, which the container will not see. {advice}"
        elif key in ("run.dir", "data.cache") and not is_seen(path, mounts, to_write=True):
            yield f"{key} is {path!r}, which the job must write to, but its mount is read-only."
