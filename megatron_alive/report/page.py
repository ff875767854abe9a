"""`alive report`: one page that needs nothing beside itself."""

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from megatron_alive.base.atomic import write_atomically
from megatron_alive.base.errors import UserError
from megatron_alive.base.json_files import encode_lines
from megatron_alive.base.terminal import say, warn
from megatron_alive.records.failures import Sizes, failures
from megatron_alive.report import charts, tables
from megatron_alive.report.reading import EPISODE_BYTES, Episode, Run, first_episodes, read_runs
from megatron_alive.report.sections import draw_sections

ASSETS = Path(__file__).with_name("assets")
RUNS_IN_TITLE = 3


def report(folders: list[Path], out: Path | None) -> None:
    """Writes the page of these runs to `out`, or else into the first run's folder."""
    runs = read_runs(folders)
    warnings = warnings_of(runs)
    sections = draw_sections(runs)
    episodes = []
    for run in runs:
        if steps := run.episodes(EPISODE_BYTES // len(runs)):
            episodes.append({"name": run.name, "steps": steps})
    rows = [(charts.colour(number), tables.summary(run, runs)) for number, run in enumerate(runs)]
    title = ", ".join(run.name for run in runs[:RUNS_IN_TITLE])
    if len(runs) > RUNS_IN_TITLE:
        title += ", …"

    out = out or runs[0].folder.report
    differences = tables.differing_settings(runs) if len(runs) > 1 else None
    write_page(out, title, rows, sections, warnings, episodes, differences)
    for name, text in warnings:
        warn(f"{name}: {text}")
    say(f"Wrote {out}")


def warnings_of(runs: Sequence[Run]) -> list[tuple[str, str]]:
    """Returns each known failure that a run shows, as the run's name and the warning."""
    warnings = []
    for run in runs:
        texts = [*failures(run.metrics, Sizes.of_saved(run.settings)).values(), run.folder.stale_export_warning()]
        warnings += [(run.name, text) for text in texts if text]
    return warnings


def write_page(
    out: Path,
    title: str,
    rows: Sequence[tuple[str, dict[str, str]]],
    sections: Mapping[str, Sequence[charts.Chart | None]],
    warnings: Sequence[tuple[str, str]],
    episodes: Sequence[dict[str, Any]] = (),
    differences: dict[str, list[str]] | None = None,
) -> None:
    """Writes a page. `rows` make its table, each with its colour in the charts. Empty sections are left out.

    If the runs' settings are compared, `differences` has a value for each row under each setting that differs.
    """
    drawn = {name: [chart for chart in section if chart] for name, section in sections.items()}
    _render(
        out,
        "page.html",
        title=title,
        rows=rows,
        columns=list(dict.fromkeys(name for _, row in rows for name in row)),
        sections={name: section for name, section in drawn.items() if section},
        warnings=warnings,
        episodes=episodes,
        differences=differences,
    )


def write_episodes_page(
    out: Path, title: str, episodes: list[Episode], metrics: dict[str, Any], warnings: Sequence[str]
) -> None:
    """Writes a page of one step's episode records, under its rates and the warnings that they give."""
    stored = [json.loads(encode_lines([episode])) for episode in episodes]  # A browser's JSON has no NaN.
    shown = first_episodes(stored, EPISODE_BYTES)
    _render(
        out,
        "step.html",
        title=title,
        rates=tables.rates(metrics),
        warnings=warnings,
        episodes=[{"name": title, "steps": {1: shown}}] if shown else [],
        tasks=sum(len(episode["tasks"]) for episode in episodes),
        shown_tasks=sum(len(episode["tasks"]) for episode in shown),
    )


def check_page_path(out: Path) -> None:
    """Refuses a path at which a page would replace anything but an earlier page of ours."""
    is_html = out.suffix.lower() in (".html", ".htm")
    if out.is_dir() or (out.exists() and not (is_html and _is_empty_or_our_page(out))):
        raise UserError(f"{out} exists and is no page of ours, so it is not replaced. Name another file.")


def _is_empty_or_our_page(file: Path) -> bool:
    with file.open("rb") as content:
        start = content.read(1024)
    return not start or (start.startswith(b"<!doctype html>") and b"<title>ALIVE: " in start)


def _render(out: Path, template: str, **values: Any) -> None:
    check_page_path(out)
    script = (ASSETS / "episodes.js").read_text()
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(ASSETS), autoescape=True, trim_blocks=True)
    page = templates.get_template(template).render(script=script, script_hash=script_hash, **values)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, page.encode(errors="replace"))
