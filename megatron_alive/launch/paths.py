"""The paths in a run's settings, as a job on other machines will need them."""

from collections.abc import Callable, Sequence
from pathlib import Path

from huggingface_hub.constants import HF_HOME

from megatron_alive.config.benchmarks import chosen_benchmarks
from megatron_alive.config.rules import BUILT_IN_CHOICES
from megatron_alive.config.schema import Config
from megatron_alive.corpus.files import BUILT_IN, hub_name

# Besides the corpus and the benchmarks, these settings hold paths. Those of a model may hold a name on the hub instead.
FOLDER_SETTINGS = ("run.dir", "run.replay", "run.branch_from", "data.cache")
MODEL_SETTINGS = ("model.path", "constructor.path", "eval.base")


def with_absolute_paths(config: Config) -> Config:
    return _mapped(config, lambda _, path: str(Path(path).expanduser().absolute()))


def relative_paths(config: Config) -> list[str]:
    """Returns a problem for each path that is relative, which a job submitted over SSH cannot use."""
    return [
        f"{key} is {path!r}, but over SSH it must be an absolute path on the cluster."
        for key, path in _listed(config).items()
        if not path.startswith("/")
    ]


def plugin_files(config: Config) -> dict[str, Path]:
    """Returns the file that each of the user's functions would lie in, by what its name has before the colon."""
    names = [*(getattr(config.selfplay, key) for key in BUILT_IN_CHOICES), config.eval.masks_by]
    names += [custom.judge for custom in config.eval.custom.values()]
    files = {}
    for location in (name.rpartition(":")[0] for name in names if ":" in name):
        file = location if location.endswith(".py") else f"{location.replace('.', '/')}.py"
        files[location] = Path(file).expanduser()
    return files


def missing_plugins(config: Config) -> list[str]:
    """Returns a problem for each file that a job will lack. An absolute path or a module may exist on the cluster."""
    return [
        f"There is no file {location}, which a setting names a function in."
        for location, file in plugin_files(config).items()
        if location.endswith(".py") and not file.is_absolute() and not file.is_file()
    ]


def is_seen(path: str, mounts: Sequence[str]) -> bool:
    """Tells whether a container with these mounts has the path, at the same place."""
    pairs = _outside_and_inside(mounts)
    return any(outside == inside and Path(path).is_relative_to(inside) for outside, inside in pairs)


def is_mounted(path: str, mounts: Sequence[str]) -> bool:
    """Tells whether a container's own path lies on a disk outside it, wherever that is."""
    return any(Path(path).is_relative_to(inside) for _, inside in _outside_and_inside(mounts))


def writable(mounts: Sequence[str]) -> list[str]:
    """Leaves out the mounts that have the flag `ro`."""
    return [mount for mount in mounts if "ro" not in _flags(mount)]


def _flags(mount: str) -> list[str]:
    """Returns the flags of `outside:inside:flag+flag`."""
    return [flag for field in mount.split(":")[2:] for flag in field.split("+")]


def _outside_and_inside(mounts: Sequence[str]) -> list[tuple[Path, Path]]:
    """Returns both ends of each mount, which is `folder`, `outside:inside` or `outside:inside:flags`."""
    pairs = []
    for mount in mounts:
        outside, *rest = mount.split(":")
        inside = rest[0] if rest else outside
        pairs.append((Path(outside), Path(inside)))
    return pairs


def unmounted_paths(config: Config, mounts: Sequence[str], is_local: bool) -> list[str]:
    """Returns a problem for each path that the container cannot read or write. What it writes elsewhere is lost."""
    paths = _listed(config)
    if paths.get("data.cache", "").startswith(config.run.dir):
        del paths["data.cache"]
    if is_local and _reads_from_hub(config):
        paths["HF_HOME"] = HF_HOME
    problems = []
    for key, path in paths.items():
        # A hub model's files are links to a folder two levels up.
        if not is_seen(path.partition("/snapshots/")[0], mounts):
            advice = "Add a folder above it to mounts, as folder:folder."
            problems.append(f"{key} is {path!r}, which the container will not see. {advice}")
        elif key in ("run.dir", "data.cache") and not is_seen(path, writable(mounts)):
            problems.append(f"{key} is {path!r}, which the job must write to, but its mount is read-only.")
    return problems


def _reads_from_hub(config: Config) -> bool:
    """Tells whether the corpus or a benchmark comes from the hub, and so lies in HF_HOME."""
    for source in config.data.sources or [config.data]:
        dataset = hub_name(source.path) if source.path else source.preset
        if dataset:
            return True
    return any(not path or hub_name(path) for path in chosen_benchmarks(config.eval).values())


def _listed(config: Config) -> dict[str, str]:
    """Returns every path on a disk, by the key of its setting."""
    paths: dict[str, str] = {}
    _mapped(config, paths.setdefault)
    return paths


def _mapped(config: Config, change: Callable[[str, str], str]) -> Config:
    """Replaces every path on a disk with `change(key, path)`. Names on the hub stay as they are."""

    def change_data(key: str, path: str) -> str:
        is_on_disk = path not in ("", *BUILT_IN) and not hub_name(path)
        return change(key, path) if is_on_disk else path

    sources = []
    for number, source in enumerate(config.data.sources):
        path = change_data(f"data.sources[{number}].path", source.path)
        sources.append(source if path == source.path else source.model_copy(update={"path": path}))
    config = config.changed("data", path=change_data("data.path", config.data.path), sources=tuple(sources))
    files = {name: change_data(f"eval.data.{name}", path) for name, path in config.eval.data.items()}
    config = config.changed("eval", data=files)

    for setting in (*FOLDER_SETTINGS, *MODEL_SETTINGS):
        section, key = setting.split(".")
        path = getattr(getattr(config, section), key)
        if path and (setting in FOLDER_SETTINGS or _is_model_on_disk(path)):
            config = config.changed(section, **{key: change(setting, path)})
    return config


def _is_model_on_disk(name: str) -> bool:
    return name.startswith("/") or Path(name).expanduser().exists()
