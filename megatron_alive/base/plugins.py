"""Loads a user's function, named as `package.module:function` or `path/to/file.py:function`."""

import hashlib
import importlib
import importlib.util
import inspect
import os
import reprlib
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from megatron_alive.base import watchdog
from megatron_alive.base.errors import PluginError, UserError
from megatron_alive.base.stop import current_stop
from megatron_alive.base.watchdog import WATCHDOG, CutShort

FRAMES_SHOWN = 3
CHARACTERS_SHOWN = 300


@cache
def load_plugin(name: str) -> Callable[..., Any]:
    location, _, attribute = name.rpartition(":")
    copy = staged_copy(Path.cwd(), location)
    try:
        if copy.is_file():
            module = _import_file(copy)
        else:
            module = _import_file(Path(location)) if location.endswith(".py") else _import_module(location)
    except Exception as error:
        raise UserError(f"{name} does not load: {type(error).__name__}: {error}") from None
    function = getattr(module, attribute, None)
    if not callable(function):
        raise UserError(f"{location} has no function {attribute!r}.")
    return function


def staged_copy(code: Path, location: str) -> Path:
    """Returns where a job's working directory has its copy of a plugin's file. The settings keep the user's name."""
    return code / f"plugin_{hashlib.sha256(os.fsencode(location)).hexdigest()[:12]}.py"


def check_signature(name: str, arguments: Sequence[str]) -> None:
    """Loads a function, and raises unless it can be called with so many positional arguments."""
    try:
        signature = inspect.signature(load_plugin(name))
    except ValueError:  # Some built-in functions have none.
        return
    try:
        signature.bind(*arguments)
    except TypeError:
        raise UserError(f"{name} takes {signature}, but it will be called with ({', '.join(arguments)}).") from None


async def call_plugin(setting: str, function: Callable[..., Any], *arguments: object) -> Any:
    """Calls a user's function, which may be async. If it raises or hangs, the error says where, and on what."""
    outcome = await WATCHDOG.call(function, arguments)
    if outcome.error is None:
        return outcome.result
    error = outcome.error
    cause = f"raised {type(error).__name__}: {error}"
    if isinstance(error, CutShort):
        current_stop().check()
        cause = f"has not returned in {WATCHDOG.seconds:g} s (run.function_seconds)."
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != watchdog.__file__]
    where = "".join(traceback.format_list(frames[-FRAMES_SHOWN:]))
    raise plugin_fault(setting, f"{cause}\n{where}".rstrip(), arguments)


def plugin_fault(setting: str, cause: str, arguments: Sequence[object]) -> PluginError:
    """Returns the error for a function that has failed on these arguments. Long texts in them are shortened."""
    shown = ", ".join(_shortened(argument) for argument in arguments)
    return PluginError(f"{setting} {cause}\nIts input was: {shown}", arguments)


def _shortened(value: object) -> str:
    if is_dataclass(value):
        values = (f"{field.name}={_shortened(getattr(value, field.name))}" for field in fields(value) if field.repr)
        return f"{type(value).__name__}({', '.join(values)})"
    return reprlib.Repr(maxstring=CHARACTERS_SHOWN).repr(value)


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    return _import_once(path, path.read_bytes())


@cache
def _import_once(path: Path, _content: bytes) -> ModuleType:
    """Imports a file under its own name, by which a child process can import it too, unless that name is taken."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    importlib.invalidate_caches()
    name = path.stem
    found = importlib.util.find_spec(name) if "." not in name else None
    if not (found and found.origin and Path(found.origin).resolve() == path):
        name = f"alive_plugin_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"
    elif name in sys.modules and not hasattr(sys.modules[name], "__alive_plugin__"):  # It was named as a module too.
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module)["__alive_plugin__"] = True
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    """Imports an installed module, or else one in the working directory."""
    working_directory = str(Path.cwd())
    if working_directory not in sys.path:
        sys.path.append(working_directory)
    return importlib.import_module(name)
