"""Checks a run before it is submitted, and fetches what its job, which runs offline, will need."""

import os
from collections.abc import Sequence
from pathlib import Path

from megatron_alive.base.errors import ServerError, UserError, collecting
from megatron_alive.base.stop import Stop
from megatron_alive.base.terminal import warn
from megatron_alive.checkpoint.fingerprint import checked_weight_files
from megatron_alive.config.benchmarks import names_heldout
from megatron_alive.config.recipes import read_config
from megatron_alive.config.schema import Config
from megatron_alive.corpus.index import copy_index, usual_cache
from megatron_alive.driver.inputs import Inputs
from megatron_alive.driver.modes import choose_mode
from megatron_alive.driver.preflight import quick_checks, settled
from megatron_alive.driver.probing import probe_endpoint
from megatron_alive.driver.standalone_eval import check_what_is_here, open_inputs
from megatron_alive.evaluation.folder import BASE, MODEL
from megatron_alive.evaluation.opening import open_benchmark
from megatron_alive.launch.cluster import Cluster, filling_a_node
from megatron_alive.launch.paths import (
    is_seen,
    missing_plugins,
    relative_paths,
    unmounted_paths,
    with_absolute_paths,
    writable,
)
from megatron_alive.launch.submission import Submission
from megatron_alive.plan.estimate import make_plan
from megatron_alive.plan.shipped_models import planned_architecture
from megatron_alive.process.machine import visible_gpus
from megatron_alive.records.folder import CORPUS_CACHE, RunFolder
from megatron_alive.rollout import cpu_kernels


def checked_config(settings: Sequence[str], cluster: Cluster, dry_run: bool, evaluates: bool = False) -> Config:
    """Checks the settings, and returns the config as the job will need it.

    Over SSH, and for a dry run, the model and the corpus need not be within reach.
    """
    config, problems = read_config(settings)
    if not evaluates:
        config = settled(config)
    if cluster.executor == "slurm":
        with collecting(problems):
            if evaluates:
                config = filling_a_node(config, cluster)
            Submission(config, cluster, smoke=False, evaluates=evaluates).nodes()  # Raises if the layout does not fit.
    if cluster.ssh.host:
        problems += relative_paths(config)
    else:
        config = with_absolute_paths(config)
        if cluster.executor == "slurm":
            problems += _missing_image(cluster)

    is_in_reach = not (cluster.ssh.host or dry_run)
    if not is_in_reach:
        problems += missing_plugins(config)
    if evaluates:
        config = _with_fetched_eval_models(config, cluster, problems, is_in_reach)
    elif is_in_reach:
        inputs = quick_checks(config, problems)
        _warn_if_too_large(config, cluster)
        if cluster.executor == "slurm":
            config = _with_fetched_models(inputs, cluster)
    else:
        _check_settings(config, cluster, problems)

    if cluster.container_image:
        config = _prepared_for_container(config, cluster, dry_run, evaluates)
    return config


def _missing_image(cluster: Cluster) -> list[str]:
    """An image on a file system that this machine lacks altogether may be on the nodes, and gets only a warning."""
    image = cluster.container_image
    is_file = image.startswith(("/", "./", "../", "~")) or image.endswith((".sqsh", ".squashfs", ".sif"))
    if not image or "://" in image or not (is_file or cluster.uses_apptainer):
        return []
    path = Path(image).expanduser().absolute()
    if os.path.exists(path):  # noqa: PTH110 (Path.exists raises where a folder may not be read)
        return []
    problem = f"container_image is {image!r}, which does not exist here. docs/slurm.md says how to build it."
    if Path(*path.parts[:2]).exists():
        return [problem]
    warn(problem)
    return []


def _prepared_for_container(config: Config, cluster: Cluster, dry_run: bool, evaluates: bool) -> Config:
    """Checks that the container will see every path, and gives the corpus's index a folder that is mounted."""
    reads_corpus = not evaluates or names_heldout(config.eval)
    needs_index_folder = reads_corpus and not config.data.cache
    if needs_index_folder:
        config = config.changed("data", cache=_index_folder(config.run.dir, cluster))
    unmounted = unmounted_paths(config, cluster.mounts, is_local=not cluster.ssh.host)
    if unmounted and not dry_run:
        raise UserError(*unmounted)
    for problem in unmounted:
        warn(problem)
    if needs_index_folder and cluster.ssh.host:
        warn(
            "data.cache is not set, so the job will read the whole corpus again while it holds its GPUs. Set it "
            "to a mounted folder, here and for `alive prepare` on the cluster."
        )
    elif needs_index_folder and not dry_run:
        for source in choose_mode(config).corpus_sources():
            copy_index(source, usual_cache(), Path(config.data.cache))
    return config


def _index_folder(run_dir: str, cluster: Cluster) -> str:
    """Returns the usual cache only if it is mounted, since a container's own home folder may not outlast it."""
    if not cluster.ssh.host and is_seen(str(usual_cache()), writable(cluster.mounts)):
        return str(usual_cache())
    return f"{run_dir}/{CORPUS_CACHE}"


def _warn_if_too_large(config: Config, cluster: Cluster) -> None:
    """Warns and does not raise, since `plan.gpu` need not be the cluster's GPU, and the plan is an estimate."""
    gpus = cluster.gpus_per_node if cluster.executor == "slurm" else len(visible_gpus())
    if gpus:
        hardware = f"the {config.plan.gpu} that plan.gpu names" if config.plan.gpu else "its nodes"
        for shortfall in make_plan(config).shortfalls:
            warn(f"By `alive plan`, this run does not fit {hardware}. {shortfall}")


def _check_settings(config: Config, cluster: Cluster, problems: list[str]) -> None:
    """Checks what it can without the weights or the corpus."""
    problems = [*problems, *choose_mode(config).endpoint_problems()]
    try:
        planned_architecture(config.model.path)
    except UserError:
        if problems:
            raise UserError(*problems) from None
        warn(f"{config.model.path} is out of reach here, so the layout and lengths are not checked yet.")
    else:
        make_plan(config, problems)
        _warn_if_too_large(config, cluster)


def _with_fetched_models(inputs: Inputs, cluster: Cluster) -> Config:
    """Fetches what the offline job will read, and returns the config with each model's name replaced by its folder."""
    config = inputs.config
    for opened in inputs.models:
        try:
            checked_weight_files(opened.folder, opened.architecture)
        except UserError as error:
            if Path(opened.model.config.model.path).exists():
                raise
            raise UserError(*error.problems, "Jobs run offline: run `alive prepare` first.") from None
        config = config.changed(opened.model.path_key, path=str(opened.folder))
    # Reading these fetches any that are on the hub and not here yet.
    mode = choose_mode(config)
    for source in mode.corpus_sources():
        source.stamp()
    for name in mode.benchmarks():
        open_benchmark(name, config.eval)
    for name, endpoint in mode.endpoints(RunFolder(config.run.dir).saved_step()).items():
        if cluster.setup and endpoint.key_source and endpoint.key_source not in os.environ:
            warn(f"The {name} is not tried before the job: {endpoint.key_source} is unset here, and setup may set it.")
            continue
        try:
            probe_endpoint(name, endpoint.model_copy(update={"patience_seconds": 0}), Stop())
        except ServerError as error:  # The nodes may reach what this machine does not.
            warn(str(error))
    _build_kernels(config, cluster)
    return config


def _with_fetched_eval_models(config: Config, cluster: Cluster, problems: list[str], is_in_reach: bool) -> Config:
    """Does the same for an evaluation. If its models are out of reach, it checks what it can without them."""
    if is_in_reach:
        models = open_inputs(config, problems).models
        _build_kernels(config, cluster)
        config = config.changed("eval", base=str(models[BASE].folder) if config.eval.base else "")
        return config.changed("model", path=str(models[MODEL].folder))
    check_what_is_here(config, problems, shares_files=not cluster.ssh.host)
    return config


def _build_kernels(config: Config, cluster: Cluster) -> None:
    """Builds vLLM's CPU kernels now if the job needs them, since the job is offline."""
    on_cpu = cluster.executor == "slurm" and not (cluster.gpus_per_node or cluster.container_image)
    if config.generates and on_cpu and not cpu_kernels.has_own_kernels():
        cpu_kernels.ensure_library()
