"""The jobs that a sweep's runs take, in an order in which they can run: warm-ups, runs and evaluations."""

import json
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import yaml

from megatron_alive.base.atomic import write_atomically
from megatron_alive.base.json_files import read_json
from megatron_alive.base.terminal import say
from megatron_alive.config.keys import config_from, flatten, stated_values, with_values
from megatron_alive.config.schema import Config
from megatron_alive.config.variants import Live, resolve
from megatron_alive.config.yaml_files import read_yaml
from megatron_alive.evaluation.folder import RESULTS
from megatron_alive.launch.status import SWEEP_RECIPES
from megatron_alive.launch.submission import Kind
from megatron_alive.records.folder import Budget, RunFolder, step_name
from megatron_alive.sweep.currency import PROTOCOL, recipe_of_scores, scored_other_weights
from megatron_alive.sweep.description import Point
from megatron_alive.sweep.file import BASE_ROW
from megatron_alive.sweep.grid import Grid

# Runs that differ only in these have the same warm-up, in which the teacher reviews and only `distill` trains.
AFTER_THE_WARMUP = (
    "run.dir", "run.steps", "selfplay.reviewer", "objective.terms", "objective.turns", "objective.fcp_weight",
    "objective.filter_groups", "objective.max_rounds", "selfplay.second_attempts", "selfplay.retry_control",
    "objective.retry_weight", "objective.reviewer_weight",
)  # fmt: skip
# An evaluation chooses these for itself.
TRAINING_LAYOUT = ("rollout.tensor", "rollout.servers", "rollout.memory_share", "rollout.colocate", "rollout.urls")
# Scores are out of date when a setting that begins so has changed.
SHAPES_SCORES = (*PROTOCOL, "model.", "prompts.fcp.prefix", "prompts.retry_hint", "eval.data", "eval.feedback")


@dataclass(frozen=True)
class Work:
    """One job. It is checked and priced by `config`, whose model is the backbone's, since others may not exist yet."""

    name: str
    kind: Kind
    point: Point  # the run that it is, or is for
    config: Config
    recipe: Path
    after: "Work | None" = None  # which must have finished first
    inherited: dict[str, str] = field(default_factory=dict)  # the settings that name the weights of `after`
    problems: Sequence[str] = ()  # in its settings
    dense: str = ""  # the model that its backbone is upcycled from

    @property
    def final(self) -> Config:
        return with_values(self.config, self.inherited)

    @property
    def folder(self) -> Path:
        return Path(self.config.run.dir)

    @property
    def awaits_upcycling(self) -> bool:
        return bool(self.dense) and not Path(self.config.model.path).exists()

    @property
    def first_step(self) -> int:
        """Returns the step after which a training goes on."""
        if self.after and "run.branch_from" in self.inherited:
            return self.after.config.run.steps
        return RunFolder(self.folder).saved_step()

    @cached_property
    def is_finished(self) -> bool:
        if self.kind == "training":
            return RunFolder(self.folder).is_finished(Budget(self.config.run.steps, self.config.run.tokens))
        results = self.folder / RESULTS
        scored = read_json(results)["results"].keys() if results.exists() else set()
        return scored >= set(self.config.eval.benchmarks) and not self._has_outdated_scores()

    def changed_keys(self, beginnings: tuple[str, ...]) -> list[str]:
        """Returns those keys that begin so, whose values were others when it was last started."""
        now = stated_values(self.final)
        before = read_yaml(self.recipe) if self.recipe.exists() else now
        return [key for key in now | before if key.startswith(beginnings) and before.get(key) != now.get(key)]

    def _has_outdated_scores(self) -> bool:
        if self.after and (
            not self.after.is_finished or scored_other_weights(self.folder, RunFolder(self.after.folder))
        ):
            return True
        return bool(self.changed_keys(SHAPES_SCORES))

    def prepare(self) -> None:
        """Writes its recipe. Scores of other weights or settings are kept under another name."""
        if self.kind == "evaluation" and self.folder.exists() and self._has_outdated_scores():
            aside = self.folder.rename(f"{self.folder}.old-{int(time.time())}")
            say(f"The weights or settings of {self.name} change, so its answers move to {aside}.")
        self.recipe.parent.mkdir(exist_ok=True)
        values = {"written_by": "alive sweep"} | stated_values(self.final)
        write_atomically(self.recipe, yaml.safe_dump(values, allow_unicode=True).encode())


def trainings(grid: Grid, points: Sequence[Point]) -> dict[str, Work]:
    """Returns each point's run by its name, with the run or the warm-up that it comes after."""
    runs: dict[str, Work] = {}
    for point in points:
        config, problems = grid.read(point)
        run = _work(grid, point.name, "training", point, config, problems)
        runs[point.name] = _with_weights_of(runs[point.starts_from], run) if point.starts_from else run
    by_warmup = defaultdict(list)
    for run in runs.values():
        if _may_share_warmup(run.config):
            by_warmup[_warmup_key(run.final)].append(run)
    for first, *others in by_warmup.values():
        warmup = _warmup_of(grid, first)
        checkpoint = RunFolder(warmup.folder).checkpoints / step_name(warmup.config.run.steps)
        for run in [first, *others] if others else []:
            if not RunFolder(run.folder).has_begun():  # or it has its warm-up, or is in the midst of its own
                inherited = run.inherited | {"run.branch_from": str(checkpoint)}
                runs[run.name] = replace(run, after=warmup, inherited=inherited)
    return runs


def _work(grid: Grid, name: str, kind: Kind, point: Point, config: Config, problems: Sequence[str]) -> Work:
    """`config` is as the grid reads it. An upcycled model is made once for all of a backbone's runs."""
    work = Work(name, kind, point, config, grid.folder / SWEEP_RECIPES / f"{name}.yaml", problems=problems)
    if not (sizes := grid.sweep.backbones[point.backbone].upcycle):
        return work
    dense = config.model.path
    model = grid.folder / "models" / f"{point.backbone}-{Path(dense).name}-{sizes.experts}-{sizes.active}"
    return replace(work, config=with_values(config, {"model.path": str(model)}), dense=dense)


def _with_weights_of(parent: Work, work: Work) -> Work:
    return replace(work, after=parent, inherited={"model.path": str(RunFolder(parent.folder).export)})


def _may_share_warmup(config: Config) -> bool:
    """A schedule or a budget of tokens would tie the warm-up to the length of the whole run."""
    resolved = resolve(config)
    only_distills = 0 < resolved.phases.warmup_steps < config.run.steps and config.teacher.warmup_trains == "distill"
    is_open_ended = config.optimizer.schedule == "constant" and not config.run.tokens
    return only_distills and is_open_ended and resolved.batches == Live() and not config.run.branch_from


def _warmup_key(config: Config) -> str:
    values = flatten(config.model_dump(mode="json"))
    shaping = {key: value for key, value in values.items() if key not in AFTER_THE_WARMUP}
    return json.dumps([shaping, config.objective.has_slow_copy], sort_keys=True)


def _warmup_of(grid: Grid, run: Work) -> Work:
    """Returns a run of its own that ends with this one's warm-up, and saves there."""
    name, steps = f"warm-up_{run.name}", run.config.teacher.warmup_steps
    values = {"run.dir": str(grid.folder / name), "run.steps": steps}
    values["checkpoint.every"] = run.config.checkpoint.every or steps
    return replace(run, name=name, config=with_values(run.config, values), recipe=run.recipe.with_stem(name))


def in_order(grid: Grid, runs: Sequence[Work]) -> list[Work]:
    """Returns the runs with all that they need. Bases come first, so that a fault in scoring shows before training."""
    bases: dict[Path, Work] = {}
    rest: dict[str, Work] = {}
    for run in runs:
        point = run.point
        if run.after:
            rest.setdefault(run.after.name, run.after)
        rest[run.name] = run
        if point.evaluation and point.base_evaluation:
            scoring = _with_weights_of(run, _evaluation(grid, point, point.evaluation, point.row, *grid.read(point)))
            rest[scoring.name] = scoring
            if point.base_evaluation not in bases:
                base = _evaluation(grid, point, point.base_evaluation, BASE_ROW, *grid.read_base(point))
                bases[point.base_evaluation] = base
    return [*bases.values(), *rest.values()]


def _evaluation(grid: Grid, point: Point, out: Path, row: str, trained: Config, problems: Sequence[str]) -> Work:
    """A model is asked as it was trained to be. `eval.limit` is for a run's own benchmarks, if it has any."""
    settings = trained.eval
    values = {key: value for key, value in stated_values(trained).items() if key not in TRAINING_LAYOUT}
    values |= {"run.dir": str(out), "run.replay": "", "run.branch_from": "", "selfplay.solver": "policy"}
    values |= {
        "eval.benchmarks": grid.sweep.benchmarks_of(row),
        "eval.scored_later": settings.benchmarks + settings.scored_later,  # eval.data may name any of them.
        "eval.limit": 0 if settings.benchmarks else settings.limit,
        "eval.base": "",
        "eval.generate_only": False,
    }
    return _work(grid, recipe_of_scores(out).stem, "evaluation", point, config_from(values), problems)
