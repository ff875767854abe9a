"""`alive sweep`: checks every run of a grid, starts those that are not finished, and gathers what there is."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from megatron_alive.base.errors import UserError, collecting
from megatron_alive.base.terminal import say
from megatron_alive.config.recipes import read_config, stated_values
from megatron_alive.config.schema import Config
from megatron_alive.config.yaml_files import read_yaml
from megatron_alive.corpus.files import hub_name
from megatron_alive.driver.modes import choose_mode
from megatron_alive.driver.preflight import settled
from megatron_alive.evaluation.opening import open_benchmark
from megatron_alive.launch.cluster import read_cluster
from megatron_alive.launch.paths import missing_plugins
from megatron_alive.plan.estimate import make_plan
from megatron_alive.records.budget import Budget
from megatron_alive.records.folder import RunFolder
from megatron_alive.records.lock import locked
from megatron_alive.records.saved_config import as_it_began, began_in_format_1, find_changes
from megatron_alive.sweep.gather import gather
from megatron_alive.sweep.grid import Point, points, read_sweep
from megatron_alive.sweep.starting import run_here, submit_in_lanes


def sweep(
    name: str, overrides: Sequence[str], cluster_file: str | None, jobs: int | None, dry_run: bool, only_gather: bool
) -> int:
    """Returns the exit status, which is 1 if any run failed."""
    settings, file = read_sweep(name)
    cluster = read_cluster(cluster_file) if cluster_file else None
    if jobs is not None and jobs < 1:
        raise UserError("--jobs is at least 1.")
    if cluster and cluster.ssh.host:
        raise UserError("A sweep reads its runs' folders, so start it on the login node, without ssh.host.")
    folder, overrides = _split_overrides(overrides, settings.dir)
    grid = points(settings, file, folder)
    if only_gather:
        gather(grid, folder)
        return 0

    failed = []
    with locked(folder):
        configs = _checked(grid, overrides, folder, dry_run)
        waiting = {name: config for name, config in configs.items() if not _is_finished(config)}
        say(f"{len(grid) - len(waiting)} of {len(grid)} run(s) in {folder} are finished.")
        if dry_run:
            say("\n".join(f"Would run {name}" for name in waiting))
            return 0
        recipes = {name: _write_recipe(folder, name, config) for name, config in waiting.items()}
        if cluster and cluster.executor == "slurm":
            submit_in_lanes(recipes, folder, cluster, jobs or settings.jobs)
        else:
            failed = run_here(recipes, folder, cluster_file, jobs or settings.jobs)
        gather(grid, folder)
    if failed:
        say(f"These failed: {', '.join(failed)}. The same command resumes them.")
    return 1 if failed else 0


def _split_overrides(overrides: Sequence[str], default_folder: str) -> tuple[Path, list[str]]:
    """Returns the sweep's folder, which a run.dir moves, and the other overrides, which apply to every run."""
    folder = default_folder
    others = []
    for word in overrides:
        if "=" not in word or word.startswith("run.seed="):
            raise UserError(f"{word!r} belongs in the sweep's file. Only other key=value settings may follow it.")
        if word.startswith("run.dir="):
            folder = word.removeprefix("run.dir=")
        else:
            others.append(word)
    return Path(folder).expanduser().resolve(), others


def _checked(grid: Sequence[Point], overrides: Sequence[str], folder: Path, dry_run: bool) -> dict[str, Config]:
    """Returns each run's config by its name, or raises with the mistakes of all runs before any starts."""
    configs = {}
    first_run_with: dict[str, str] = {}  # Each problem is reported once, under the first run that has it.
    for point in grid:
        config, problems = read_config(overrides, point.recipe)
        try:
            configs[point.name] = _checked_run(point, config, problems, folder, dry_run)
        except UserError as error:
            for problem in error.problems:
                first_run_with.setdefault(problem, point.name)
    if first_run_with:
        raise UserError(*(f"{name}: {problem}" for problem, name in first_run_with.items()))
    _check_one_method(configs)
    return configs


def _check_one_method(configs: dict[str, Config]) -> None:
    """Raises if new runs, with today's defaults, would stand in one table with runs that keep those of format 1."""
    earlier = [name for name, config in configs.items() if began_in_format_1(RunFolder(config.run.dir))]
    if 0 < len(earlier) < len(configs) and not configs[earlier[0]].run.accept_changes:
        raise UserError(
            f"{earlier[0]} began under an earlier release and keeps its defaults, but {len(configs) - len(earlier)} "
            "other run(s) would have today's. Choose another run.dir, or give the earlier settings that CHANGELOG.md "
            "lists, with run.accept_changes=true."
        )


def _checked_run(point: Point, config: Config, problems: list[str], folder: Path, dry_run: bool) -> Config:
    with collecting(problems):
        _check_files(config)
    if problems:
        raise UserError(*problems)
    with_model = _upcycled(config, point, folder, dry_run) if point.upcycle else config
    if with_model:
        config = with_model
        make_plan(settled(config))  # Raises if the layout or the lengths do not suit the model.
    if _is_finished(config):
        _check_unchanged(config, _recipe_file(folder, point.name))
    return config


def _check_files(config: Config) -> None:
    if problems := missing_plugins(config):
        raise UserError(*problems)
    mode = choose_mode(config)
    for source in mode.corpus_sources():
        source.check_columns()
    for name, path in mode.benchmarks().items():
        if path and not hub_name(path):
            open_benchmark(name, config.eval)


def _check_unchanged(config: Config, recipe: Path) -> None:
    """Raises if a finished run had other settings. It will be skipped, so it never gets to compare them itself."""
    folder = RunFolder(config.run.dir)
    now = stated_values(config)
    before = read_yaml(recipe) if recipe.exists() else now
    changes = [change.message for change in find_changes(folder, as_it_began(config, folder), {})]
    inputs = [key for key in now | before if key.startswith(("model.", "data.", "eval.benchmarks"))]
    changes += [f"{key} has changed." for key in inputs if before.get(key) != now.get(key)]
    if folder.exported_step() > _budget(config).final_step(folder.read_metrics()):
        changes.append("It has gone past the budget.")
    if changes and not config.run.accept_changes:
        raise UserError(f"It was run with other settings. {' '.join(changes)} Choose another run.dir.")


def _upcycled(config: Config, point: Point, folder: Path, dry_run: bool) -> Config | None:
    """Returns the config with the upcycled model, which is made once for all of a backbone's runs.

    A dry run does not make the model, and gets None if it is not there yet.
    """
    assert point.upcycle
    experts, active = point.upcycle.experts, point.upcycle.active
    model = folder / "models" / f"{point.backbone}-{Path(config.model.path).name}-{experts}-{active}"
    if not model.exists():
        if dry_run:
            return None
        from megatron_alive.checkpoint.upcycle import upcycle

        say(f"Upcycling {config.model.path} to {experts} experts.")
        model.parent.mkdir(exist_ok=True)
        upcycle(config.model.path, model, overwrite=False, experts=experts, active=active, seed=0)
    return config.changed("model", path=str(model))


def _is_finished(config: Config) -> bool:
    return RunFolder(config.run.dir).is_finished(_budget(config))


def _budget(config: Config) -> Budget:
    return Budget(config.run.steps, config.run.tokens)


def _recipe_file(folder: Path, name: str) -> Path:
    return folder / "recipes" / f"{name}.yaml"


def _write_recipe(folder: Path, name: str, config: Config) -> Path:
    path = _recipe_file(folder, name)
    path.parent.mkdir(exist_ok=True)
    path.write_text(yaml.safe_dump(stated_values(config), allow_unicode=True))
    return path
