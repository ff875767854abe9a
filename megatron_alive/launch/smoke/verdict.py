"""A smoke test's verdict: a line for each point on the terminal, and one file for a bug report."""

import json
import re
import textwrap
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from megatron_alive.base.atomic import write_atomically
from megatron_alive.base.terminal import say
from megatron_alive.base.version import source_commit
from megatron_alive.config.keys import SETTINGS, flatten
from megatron_alive.config.schema import Config
from megatron_alive.records.folder import RunFolder

POINTS = (
    "nodes", "versions", "collective", "kernels", "tiny update", "steps", "gap", "peak memory", "lengths",
    "usable tasks", "reviewer's margin", "save and resume", "projected hours",
)  # fmt: skip
REPORT = "smoke-report.json"
LABEL_WIDTH = 28
LINE_WIDTH = 120
# A line of a traceback, or the type of an exception. Its message may quote anything, and is left out.
TRACEBACK = re.compile(
    r'File "[^"]*/(?P<file>\w+/\w+\.py)", line (?P<line>\d+)|\b(?P<type>[A-Z]\w*(?:Error|Exception))(?=: )', re.ASCII
)
TRACEBACK_LINES = 60


@dataclass(frozen=True)
class Check:
    """Its texts go into the report, so they hold only figures and words of ours."""

    outcome: Literal["ok", "warning", "FAILED", "not run"]
    found: str = ""
    remedy: str = ""


@dataclass
class Verdict:
    folder: RunFolder  # the smoke test's own
    facts: dict[str, Any]  # for the report alone
    checks: dict[str, Check] = field(default_factory=lambda: dict.fromkeys(POINTS, Check("not run")))

    @property
    def failed(self) -> list[str]:
        return [point for point, check in self.checks.items() if check.outcome == "FAILED"]

    def show(self) -> None:
        lines = ["", "The smoke test's verdict:"]
        indent = " " * (LABEL_WIDTH + 2)
        for point, check in self.checks.items():
            lines.append(f"  {f'{check.outcome:9}{point}':{LABEL_WIDTH}}{check.found}".rstrip())
            lines += textwrap.wrap(check.remedy, LINE_WIDTH, initial_indent=indent, subsequent_indent=indent)
        say("\n".join(lines))

    def write(self) -> Path:
        """Writes the report into the smoke test's folder, and returns its path."""
        folder = self.folder
        report = {
            "commit": source_commit(),
            "checks": {point: asdict(check) for point, check in self.checks.items()},
            **self.facts,
            "steps": folder.read_metrics(),
            "tracebacks": dict(_tracebacks(folder.path)) if self.failed else {},
        }
        folder.path.mkdir(parents=True, exist_ok=True)
        write_atomically(folder.path / REPORT, json.dumps(report, indent=1).encode())
        return folder.path / REPORT


def plain_settings(config: Config) -> dict[str, Any]:
    """Returns the numbers, switches and choices. Any other text may hold a secret or a document."""
    return {
        key: value
        for key, value in flatten(config.model_dump(mode="json")).items()
        if isinstance(value, int | float) or _is_a_choice(value, SETTINGS[key].annotation)
    }


def _is_a_choice(value: object, annotation: object) -> bool:
    return any(value == choice or _is_a_choice(value, choice) for choice in get_args(annotation))


def outline(traceback: str) -> list[str]:
    """Returns the last places and types of exceptions in a log, without any message."""
    found = [match["type"] or f"{match['file']}:{match['line']}" for match in TRACEBACK.finditer(traceback)]
    return found[-TRACEBACK_LINES:]


def _tracebacks(folder: Path) -> Iterator[tuple[str, list[str]]]:
    for log in sorted(folder.rglob("*.log")):
        if places := outline(log.read_text(errors="replace")):
            yield str(log.relative_to(folder)), places
