"""Reads a sweep's file into the recipes of its runs."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from itertools import product, zip_longest
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError

from megatron_alive.base.errors import UserError
from megatron_alive.config.credentials import refuse_secrets
from megatron_alive.config.keys import flatten
from megatron_alive.config.recipes import find_recipe, own_or_shipped, validation_problems
from megatron_alive.config.schema import Count, Name, Section, Whole
from megatron_alive.config.yaml_files import read_yaml

MOST_STEPS = 100_000  # the step limit of a sweep that only counts tokens
MOST_RUNS = 10_000
LONGEST_NAME = 250  # bytes: a file's name takes 255, and a run's recipe adds `.yaml` to the run's
Seeds = Annotated[tuple[Whole, ...], Field(min_length=1)]
Recipes = Annotated[tuple[Name, ...], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)]


class Upcycling(Section):
    experts: Count
    active: Count


class Backbone(Section):
    inherits: Recipes = ()
    settings: dict[str, Any] = Field(default={})
    seeds: Seeds | None = None
    upcycle: Upcycling | None = None


class SweepFile(Section):
    dir: Name
    steps: Count | None = None
    tokens: Count | None = None
    jobs: Count = 1
    seeds: Seeds = (0,)
    inherits: Recipes = ()
    settings: dict[str, Any] = Field(default={})
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default={})
    backbones: Annotated[dict[Annotated[str, Field(pattern=r"^\w[\w.-]*$")], Backbone], Field(min_length=1)]


@dataclass(frozen=True)
class Point:
    """One run of the grid."""

    name: str
    backbone: str
    variant: str  # its name without the seed
    recipe: dict[str, Any]
    upcycle: Upcycling | None


def read_sweep(name: str) -> tuple[SweepFile, Path]:
    """Reads a sweep's file, given by its path or by the name of a shipped one. Returns it with its path."""
    path = own_or_shipped(name, "sweep", "sweeps")
    try:
        sweep = SweepFile.model_validate(read_yaml(path))
    except ValidationError as errors:
        raise UserError(*(f"{path}: {problem}" for problem in validation_problems(errors, hide=()).values())) from None
    if not (sweep.steps or sweep.tokens):
        raise UserError(f"{path} needs `steps` or `tokens`: the budget that all its runs share.")
    if reserved := sweep.grid.keys() & {"run.seed", "run.steps", "run.tokens", "run.dir"}:
        raise UserError(f"{path}: grid cannot vary {min(reserved)}, which `seeds`, `steps`, `tokens` and `dir` set.")
    seeds = sum(len(backbone.seeds or sweep.seeds) for backbone in sweep.backbones.values())
    if seeds * math.prod(map(len, sweep.grid.values())) > MOST_RUNS:
        raise UserError(f"{path} makes more than the {MOST_RUNS:,} runs that a sweep may have. Vary fewer settings.")
    return sweep, path


def points(sweep: SweepFile, file: Path, folder: Path) -> list[Point]:
    """Returns the runs seed by seed, so that a sweep that is cut short has run every backbone."""
    variants = []  # for each backbone and combination of the grid's values, its runs
    for backbone in sweep.backbones:
        for values in product(*sweep.grid.values()):
            varied = dict(zip(sweep.grid, values, strict=True))
            variants.append(_runs_of_variant(sweep, backbone, varied, file, folder))
    for name, times in Counter(point.name for runs in variants for point in runs).items():
        if times > 1:
            raise UserError(f"{file} has the run {name} twice. Look for a repeated seed or value.")
    return [point for same_turn in zip_longest(*variants) for point in same_turn if point]


def _runs_of_variant(sweep: SweepFile, name: str, varied: dict[str, Any], file: Path, folder: Path) -> list[Point]:
    """Returns a run for each seed of the backbone with this name, under these values of the grid."""
    refuse_secrets(varied)  # They become part of the run's name.
    backbone = sweep.backbones[name]
    variant = "_".join([name, *(_label(key, value) for key, value in varied.items())])
    parents = [str(find_recipe(parent, file.parent)) for parent in sweep.inherits + backbone.inherits]
    budget = {"run.steps": sweep.steps or MOST_STEPS, "run.tokens": sweep.tokens or 0}
    settings = {"inherits": parents} | flatten(sweep.settings) | flatten(backbone.settings) | varied | budget
    runs = []
    for seed in backbone.seeds or sweep.seeds:
        run = f"{variant}_seed-{seed}"
        if len(run.encode()) > LONGEST_NAME:
            raise UserError(f"{file}: {run[:60]}… is too long for a folder's name. Vary long values as backbones.")
        recipe = settings | {"run.seed": seed, "run.dir": str(folder / run)}
        runs.append(Point(run, name, variant, recipe, backbone.upcycle))
    return runs


def _label(key: str, value: Any) -> str:
    """Turns a setting into a piece of a folder's name: optimizer.lr=0.1 becomes lr-0.1."""
    return re.sub(r"[^\w.+-]+", "-", f"{key.rpartition('.')[2]}-{value}")
