"""`alive sweep`: checks every run of a grid, starts those that are not finished, and gathers what there is."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from megatron_alive.base.errors import UserError, collecting
from megatron_alive.base.terminal import say
from megatron_alive.config.keys import flatten, stated_values, with_values
from megatron_alive.config.recipes import read_config
from megatron_alive.config.schema import Config, RunConfig
from megatron_alive.config.unused import warn_of_unused_by_all
from megatron_alive.config.variants import resolve
from megatron_alive.config.yaml_files import read_yaml
from megatron_alive.corpus.files import hub_name
from megatron_alive.corpus.source import open_sources
from megatron_alive.driver.preflight import settled
from megatron_alive.evaluation.opening import open_benchmark
from megatron_alive.launch.cluster import read_cluster
from megatron_alive.launch.paths import missing_plugins
from megatron_alive.plan.estimate import checked_run
from megatron_alive.records.folder import Budget, RunFolder, locked
from megatron_alive.records.saved_config import as_it_began, began_in_format_1, find_changes
from megatron_alive.sweep.gather import gather
from megatron_alive.sweep.grid import Point, Upcycling, points, read_sweep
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
        own_keys = [*flatten(settings.settings), *settings.grid, *(word.partition("=")[0] for word in overrides)]
        warn_of_unused_by_all(configs.values(), own_keys)
        waiting = {name: config for name, config in configs.items() if not _is_finished(config.run)}
        say(f"{len(grid) - len(waiting)} of {len(grid)} run(s) in {folder} are finished.")
        if dry_run:
            say("\n".join(f"Would run {name}" for name in waiting))
            return 0
        recipes = {name: _recipe_file(folder, name) for name in waiting}
        for name, recipe in recipes.items():
            recipe.parent.mkdir(exist_ok=True)
            values = {"written_by": "alive sweep"} | stated_values(waiting[name])
            recipe.write_text(yaml.safe_dump(values, allow_unicode=True))
        if cluster and not cluster.is_local:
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
        try:
            configs[point.name] = _config_of(point, overrides, folder, dry_run)
        except UserError as error:
            for problem in error.problems:
                first_run_with.setdefault(problem, point.name)
    if first_run_with:
        raise UserError(*(f"{name}: {problem}" for problem, name in first_run_with.items()))
    earlier = [name for name, config in configs.items() if began_in_format_1(RunFolder(config.run.dir))]
    if 0 < len(earlier) < len(configs) and not configs[earlier[0]].run.accept_changes:  # They would share one table.
        raise UserError(
            f"{earlier[0]} began under an earlier release and keeps its defaults, but {len(configs) - len(earlier)} "
            "other run(s) would have today's. Choose another run.dir, or give the earlier settings that CHANGELOG.md "
            "lists, with run.accept_changes=true."
        )
    return configs


def _config_of(point: Point, overrides: Sequence[str], folder: Path, dry_run: bool) -> Config:
    config, problems = read_config(overrides, point.recipe)
    run = resolve(config)
    problems += missing_plugins(run)
    with collecting(problems):
        for source in open_sources(config.data) if config.reads_corpus else []:
            source.check_columns()
        for name, path in run.benchmarks.items():
            if path and not hub_name(path):
                open_benchmark(name, config.eval)
    if problems:
        raise UserError(*problems)
    if point.upcycle:
        model = _upcycled(config.model.path, point.upcycle, folder / "models" / point.backbone, dry_run)
        if not model.exists():
            return config
        config = with_values(config, {"model.path": str(model)})
    checked_run(settled(config))  # Raises if the layout or the lengths do not suit the model.
    if _is_finished(config.run):
        _check_unchanged(config, _recipe_file(folder, point.name))
    return config


def _check_unchanged(config: Config, recipe: Path) -> None:
    """Raises if a finished run had other settings. It will be skipped, so it never gets to compare them itself."""
    folder = RunFolder(config.run.dir)
    now = stated_values(config)
    before = read_yaml(recipe) if recipe.exists() else now
    changes = [change.message for change in find_changes(folder, as_it_began(config, folder), {})]
    inputs = [key for key in now | before if key.startswith(("model.", "data.", "eval.benchmarks"))]
    changes += [f"{key} has changed." for key in inputs if before.get(key) != now.get(key)]
    if folder.exported_step() > Budget(config.run.steps, config.run.tokens).final_step(folder.read_metrics()):
        changes.append("It has gone past the budget.")
    if changes and not config.run.accept_changes:
        raise UserError(f"It was run with other settings. {' '.join(changes)} Choose another run.dir.")


def _upcycled(dense: str, sizes: Upcycling, stem: Path, dry_run: bool) -> Path:
    """Returns the upcycled model's folder. It is made once for all of a backbone's runs, and not by a dry run."""
    model = Path(f"{stem}-{Path(dense).name}-{sizes.experts}-{sizes.active}")
    if not (dry_run or model.exists()):
        from megatron_alive.checkpoint.upcycle import upcycle

        say(f"Upcycling {dense} to {sizes.experts} experts.")
        model.parent.mkdir(exist_ok=True)
        upcycle(dense, model, overwrite=False, experts=sizes.experts, active=sizes.active, seed=0)
    return model


def _is_finished(run: RunConfig) -> bool:
    return RunFolder(run.dir).is_finished(Budget(run.steps, run.tokens))


def _recipe_file(folder: Path, name: str) -> Path:
    return folder / "recipes" / f"{name}.yaml"
