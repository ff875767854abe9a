"""A run's config.yaml: writes it, reads it, and compares it with the settings of a later command."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from megatron_alive.base.atomic import write_atomically
from megatron_alive.base.errors import UserError
from megatron_alive.base.terminal import warn
from megatron_alive.base.version import package_versions, source_commit
from megatron_alive.checkpoint.fingerprint import is_same_fingerprint
from megatron_alive.config.credentials import holds_secret
from megatron_alive.config.keys import DEFAULTS, flatten, keys_with, stated_values, with_values
from megatron_alive.config.migration import (
    FIRST_FORMAT,
    FIRST_ORDER,
    RUN_FORMAT,
    kept_from_format_1,
    migrated,
    was_stored_as,
)
from megatron_alive.config.recipes import BASE_PROMPTS, shipped_values, with_base_prompts
from megatron_alive.config.schema import Config
from megatron_alive.config.traits import Trait
from megatron_alive.config.yaml_files import read_yaml
from megatron_alive.corpus.index import VERSION as READING
from megatron_alive.records.folder import RunFolder
from megatron_alive.records.parent import Parent

FINGERPRINTS = "written_by.fingerprints."
# With a benchmark's name after it, this names the fingerprint of its questions.
BENCHMARK = "benchmark "


@dataclass(frozen=True)
class Change:
    key: str  # of a setting, or the name of a fingerprint
    message: str


def write_config(folder: RunFolder, config: Config, fingerprints: dict[str, str], parent: Parent | None = None) -> None:
    """Keeps the config that it replaces, if that differs in anything that affects learning.

    A branch gives its `parent` once. Later configs of the run carry that over.
    """
    if folder.saved_step() and find_changes(folder, config, fingerprints):
        candidates = (folder.earlier_config(folder.saved_step(), number) for number in count(1))
        earlier = next(path for path in candidates if not path.exists())
        write_atomically(earlier, folder.config.read_bytes())
    saved = _settings_of_begun_run(folder)
    if (_settings_of_begun_run(parent.run) if parent and parent.run else saved).get(FIRST_ORDER):
        warn(
            f"{folder.path} goes on from a run of the first release. It holds out the same documents, but chunks of "
            "under five words are now joined to their neighbours, and records that share a held-out passage are left "
            "out, so its order and its held-out masks may differ from here on."
        )
    # A benchmark that is left out now has its scores in the folder still, and may come back.
    benchmarks = {name: value for name, value in _saved_fingerprints(saved).items() if name.startswith(BENCHMARK)}
    provenance = {
        "packages": package_versions(),
        "commit": source_commit(),
        "fingerprints": benchmarks | fingerprints,
        "reading": READING,
        **_origin(saved, parent),
    }
    content = {"format_version": RUN_FORMAT, "written_by": provenance, **_as_stored(config)}
    write_atomically(folder.config, yaml.safe_dump(content, sort_keys=False, allow_unicode=True).encode())


def _origin(saved: dict[str, Any], parent: Parent | None) -> dict[str, Any]:
    """Returns what is settled when a run starts, and holds for all of it."""
    if parent:
        return {"parent": {"run": str(parent.run.path if parent.run else parent.checkpoint), "step": parent.step}}
    origin = {}
    if FIRST_FORMAT in saved:
        origin[FIRST_FORMAT.removeprefix("written_by.")] = saved[FIRST_FORMAT]
    if "written_by.parent.run" in saved:
        origin["parent"] = {key: saved[f"written_by.parent.{key}"] for key in ("run", "step")}
    return origin


def read_saved_settings(folder: RunFolder, file: Path | None = None) -> dict[str, Any]:
    """Returns what the config, or an earlier one in `file`, holds by dotted key. Without a config, that is nothing."""
    file = file or folder.config
    return migrated(flatten(read_yaml(file)), file) if file.is_file() else {}


def _settings_of_begun_run(folder: RunFolder) -> dict[str, Any]:
    """Returns nothing for a run that would start again from its first step."""
    return read_saved_settings(folder) if folder.has_begun() else {}


def began_in_format_1(folder: RunFolder) -> bool:
    return _settings_of_begun_run(folder).get(FIRST_FORMAT) == 1


def as_it_began(config: Config, folder: RunFolder) -> Config:
    """Returns the config with which the command that began the run in this folder goes on.

    That has the prompts that the run chose for a base model. A run that began in format 1 also keeps its own value of
    each setting whose default or shipped value has changed since, unless the command gives another.
    """
    saved, base_prompts = _settings_of_begun_run(folder), shipped_values(BASE_PROMPTS)
    if saved.get(FIRST_FORMAT) != 1:
        has_base_prompts = any(saved.get(key) == value for key, value in base_prompts.items() if "template" in key)
        return with_base_prompts(config) if has_base_prompts else config
    stated, shipped, gpu_recipe = stated_values(config), base_prompts, shipped_values("gpu")
    if stated.get("eval.heldout_share") == gpu_recipe["eval.heldout_share"]:  # The command has a GPU recipe.
        shipped = shipped | gpu_recipe
    kept = kept_from_format_1(saved, stated, shipped)
    if overruled := [key for key in kept if key in stated and stated[key] != kept[key]]:
        warn(f"{folder.path} keeps what it began with for {', '.join(overruled)}. To change those, branch it.")
    return with_values(config, kept)


def find_changes(folder: RunFolder, config: Config, fingerprints: dict[str, str]) -> list[Change]:
    """Lists how a run differs from the one in the folder, in anything that affects what it learns."""
    if not folder.config.exists():
        return []
    saved = read_saved_settings(folder)
    if "format_version" not in saved:
        raise UserError(f"{folder.config} was not written by a run, and would be overwritten. Choose another run.dir.")

    changes, began_with = [], _saved_fingerprints(saved)
    for name, fingerprint in fingerprints.items():
        is_added = name.startswith(BENCHMARK) and name not in began_with
        if not (is_added or is_same_fingerprint(began_with.get(name, ""), fingerprint)):
            message = f"The {name} is not the one that the run began with."
            if name == "corpus" and saved.get("written_by.reading") != READING:
                message += " This release reads some files differently, which may be the only cause."
            changes.append(Change(name, message))
    compared = began_with.keys() & fingerprints.keys()
    free = set(keys_with(Trait.FREE))
    if config.optimizer.schedule != "constant":
        free.remove("run.steps")  # It shapes the schedule.
    for key, value in flatten(_as_stored(config)).items():
        before = saved.get(key, DEFAULTS[key])  # A setting may be newer than the run.
        if key == "eval.data":  # A file whose questions have been compared may have moved.
            before = {name: path for name, path in before.items() if BENCHMARK + name not in compared}
        if key in free or _means_the_same(key, before, value):
            continue
        is_too_long_to_show = "template" in key or "examples" in key
        if is_too_long_to_show or holds_secret(key, before):
            changes.append(Change(key, f"{key} has changed."))
        else:
            changes.append(Change(key, f"{key} was {before!r}, and is now {value!r}."))
    return changes


def _saved_fingerprints(saved: dict[str, Any]) -> dict[str, str]:
    return {key.removeprefix(FINGERPRINTS): str(value) for key, value in saved.items() if key.startswith(FINGERPRINTS)}


def _means_the_same(key: str, before: Any, now: Any) -> bool:
    if before == now:
        return True
    if key == "run.branch_from":
        return not now  # A branch that has started no longer needs it.
    if key in ("eval.data", "eval.custom"):
        return all(now.get(name) == value for name, value in before.items())  # A benchmark may be added.
    return was_stored_as(key, before, now)


def _as_stored(config: Config) -> dict[str, Any]:
    """Returns the settings, with the values that depend on others or on the working directory spelled out."""
    settings = config.model_dump(mode="json")
    settings["objective"]["clip_low"], settings["objective"]["clip_high"] = config.objective.clips
    settings["run"]["accept_changes"] = False  # It holds for one command, and this file is a recipe too.
    for key in ("replay", "branch_from"):
        if path := settings["run"][key]:
            settings["run"][key] = str(RunFolder(path).path)
    return settings
