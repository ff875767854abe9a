"""Which files a path, folder or glob stands for, and which of them are left out."""

import glob
import os
import re
import shlex
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from pathlib import Path

from megatron_alive.base.errors import UserError
from megatron_alive.corpus.outputs import kind_of_output
from megatron_alive.corpus.source_code import CODE_SUFFIXES, VENDORED_FOLDERS, why_not_handwritten

BUILT_IN = {f"builtin:{name}": Path(__file__).with_name(f"{name}.jsonl") for name in ("sample", "equations")}
HUB = "hf:"
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zstd")
FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq", ".arrow"), "arrow"),
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst", ".tex"), "text"),
    **dict.fromkeys(CODE_SUFFIXES, "code"),
    **dict.fromkeys((".html", ".htm"), "html"),
    ".pdf": "pdf",
}
TABLES = ("json", "csv", "arrow")
# A run that the first release began has read only these from a folder.
LEGACY_FORMATS = (*TABLES, "text")
# For formats that are not read, a command to suggest. {0} is the file, and {1} a text file to write.
CONVERTERS = {
    **dict.fromkeys((".docx", ".odt", ".rtf", ".epub"), "pandoc {0} -t plain -o {1}"),
    ".doc": "libreoffice --headless --convert-to txt {0}",
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "libreoffice --headless --convert-to csv {0}"),
    ".zip": "unzip {0}",
    **dict.fromkeys((".tar", ".tgz"), "tar -xf {0}"),
}
_ABOUT_THE_DATA = re.compile(r"(readme|license|licence)(\..*)?|dataset_(infos?|dict)\.json|state\.json", re.IGNORECASE)


@dataclass(frozen=True)
class LeftOut:
    kind: str  # what it shares with others, as in "vendored or built"
    message: str


@dataclass(frozen=True)
class Listing:
    files: list[Path] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    broken: list[str] = field(default_factory=list)  # names that should be read but lead to no file, with the reason
    advice: str = ""  # how to ask for the source files that are left out only because nobody did


def hub_name(path: str) -> str | None:
    """Returns the hub dataset that a path names: `hf:owner/name`, or `owner/name` if that looks like no local file."""
    if path.startswith(HUB):
        return path.removeprefix(HUB).removeprefix("//").removeprefix("datasets/")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path):
        return None
    # A dataset's name may end like a source file's, as in `owner/three.js`.
    is_file_name = suffix(Path(path)) in {*FORMATS, *CONVERTERS} - {*CODE_SUFFIXES}
    looks_local = is_file_name or os.path.exists(Path(path).parent)  # noqa: PTH110
    return None if looks_local else path


def suffix(path: Path) -> str:
    """Returns the suffix in lower case, ignoring a compression's: that of `a.JSONL.gz` is `.jsonl`."""
    if path.suffix.lower() in COMPRESSIONS:
        path = path.with_suffix("")
    return path.suffix.lower()


def list_files(pattern: str, kind: str = "corpus", formats: Collection[str] = (), legacy: bool = False) -> Listing:
    """Lists the readable files of a path, folder or glob, and raises if there are none.

    `kind` is for messages, and `formats` is the setting `data.formats`.
    """
    path = BUILT_IN.get(pattern) or Path(os.path.expanduser(pattern))  # noqa: PTH111
    if os.path.isfile(path):  # noqa: PTH113 (Path's own raises for a name that is too long)
        if suffix(path) in CONVERTERS:
            raise UserError(_why_left_out(path))
        return Listing([path])
    files, left_out = _without_our_output(_matching_files(path), path)
    found = {file: FORMATS.get(suffix(file)) for file in files}
    present = {file_format for file_format in found.values() if file_format}
    chosen = _chosen_formats(found, formats or (LEGACY_FORMATS if legacy else ()))
    # Among text files a README is one more document, but beside tables it only describes them.
    has_tables = not chosen.isdisjoint(TABLES)
    readable, broken = [], []
    for file, file_format in found.items():
        if has_tables and _ABOUT_THE_DATA.fullmatch(file.name):
            left_out.append(LeftOut("about the data", f"{file} describes the data, and is not part of it."))
        elif not file_format:
            kind = "to be converted" if suffix(file) in CONVERTERS else "of other suffixes"
            left_out.append(LeftOut(kind, _why_left_out(file)))
        elif file_format not in chosen:
            message = f"{file} is read only if data.formats has {file_format}."
            left_out.append(LeftOut(f"of the format {file_format}", message))
        elif "code" in chosen and (folder := _vendored_folder(file, path)):
            message = f"{file} is in {folder}/, which is for vendored or built files. Name it to read it."
            left_out.append(LeftOut("vendored or built", message))
        elif not os.path.isfile(file):  # noqa: PTH113
            broken.append(_why_left_out(file))
        elif file_format == "pdf" and not (formats or file.stat().st_size):
            left_out.append(LeftOut("empty", f"{file} is empty."))
        elif file_format == "code" and (how_made := why_not_handwritten(file)):
            left_out.append(LeftOut(how_made, f"{file} is {how_made}. Name it to read it."))
        else:
            readable.append(file)
    if not (readable or broken):
        reasons = (entry.message for entry in left_out[:10])
        raise UserError(f"The {kind} {pattern!r} is no file, and matches none that can be read.", *reasons)
    advice = ""
    if not formats and (others := ",".join(sorted(present - chosen))):
        advice = f"To read its {others} files, set data.formats=all, or data.formats={others} for those alone."
    return Listing(_each_once(readable), left_out, broken, advice)


def _without_our_output(files: list[Path], pattern: Path) -> tuple[list[Path], list[LeftOut]]:
    """Leaves out what lies in the folders of runs and the like, unless the pattern starts inside such a folder."""
    is_folder = os.path.isdir(pattern)  # noqa: PTH112
    top = pattern if is_folder else Path(*takewhile(lambda part: not glob.has_magic(part), pattern.parts))

    @cache
    def output_around(folder: Path) -> str | None:
        if not folder.is_relative_to(top):
            return None
        outer = output_around(folder.parent) if folder not in (top, folder.parent) else None
        kind = None if outer else kind_of_output(folder)
        return f"{folder} is {kind}, which is no corpus. Name a file or a folder in it to read that." if kind else outer

    kept, reasons = [], dict[str, None]()
    for file in files:
        # A run may have been started in the very folder that holds its corpus.
        is_users = file.parent == top and FORMATS.get(suffix(file)) not in ("json", "html")
        if (reason := output_around(file.parent)) and not is_users:
            reasons[reason] = None
        else:
            kept.append(file)
    return kept, [LeftOut("folders that alive wrote", reason) for reason in reasons]


def _chosen_formats(found: dict[Path, str | None], asked_for: Collection[str]) -> set[str]:
    """Returns which of the formats that a folder has are read."""
    present = {file_format for file_format in found.values() if file_format}
    if "all" in asked_for:
        return present
    if asked_for:
        return present.intersection(asked_for)
    others = {found[file] for file in found if not _ABOUT_THE_DATA.fullmatch(file.name)} - {"code", None}
    is_dataset = bool(others) and others <= set(TABLES)  # Its source files are then the scripts that made it.
    return present - {"code"} if is_dataset else present


def _vendored_folder(file: Path, pattern: Path) -> str | None:
    """Returns the name of a folder of vendored or built files that holds the file, unless the pattern spells it."""
    return next((name for name in file.parent.parts if name in VENDORED_FOLDERS and name not in pattern.parts), None)


def _each_once(files: list[Path]) -> list[Path]:
    """Keeps the first of the names that links give to one file."""
    first_names: dict[Path, Path] = {}
    for file in files:
        first_names.setdefault(file.resolve(), file)
    return list(first_names.values())


def _matching_files(path: Path) -> list[Path]:
    """Returns the files under a folder, or those that a glob matches, with the files under any folder it matches."""
    matches = [path] if os.path.isdir(path) else _glob(path)  # noqa: PTH112
    files: set[Path] = set()
    seen: set[Path] = set()
    for match in matches:
        if not os.path.isdir(match):  # noqa: PTH112
            files.add(match)
            continue
        for folder, names in _walk(match, seen):
            files.update(folder / name for name in names if not name.startswith((".", "~$")))
    return sorted(files)


def _glob(pattern: Path) -> list[Path]:
    """Returns what a pattern matches. The standard library's `**` would follow links in circles."""
    parts = pattern.parts
    if "**" not in parts:
        return sorted(map(Path, glob.glob(str(pattern))))  # noqa: PTH207
    stars = parts.index("**")
    matches = set()
    for top in _glob(Path(*parts[:stars])):
        for folder, _ in _walk(top, set()):
            matches.update(_glob(Path(glob.escape(str(folder)), *parts[stars + 1 :])))
    return sorted(matches)


def _walk(top: Path, seen: set[Path]) -> Iterator[tuple[Path, list[str]]]:
    """Yields each folder under `top` that is not yet in `seen`, with the names of its files.

    Hidden folders and those that macOS leaves behind are skipped, and so are links that lead above `top`.
    """
    above = Path(os.path.realpath(top)).parents
    for parent, folders, names in os.walk(top, followlinks=True):
        real = Path(parent).resolve()
        if real in seen or real in above:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield Path(parent), names


def _why_left_out(path: Path) -> str:
    if path.is_symlink() and not os.path.exists(path):  # noqa: PTH110
        return f"{path} is a link to {path.readlink()}, which leads to no file. Mend or remove the link."
    if not path.is_file():
        return f"{path} is no ordinary file."
    if command := CONVERTERS.get(suffix(path)):
        names = (shlex.quote(str(name.absolute())) for name in (path, path.with_suffix(".txt")))
        return f"{path} cannot be read as it is. Convert it with: {command.format(*names)}"
    others = (known for known, file_format in FORMATS.items() if file_format != "code")
    return f"{path} has the suffix of no source file, and none of {' '.join(others)}."
