"""Checks a job before it is submitted, and fetches what it will need, since it runs offline."""

import os
import secrets
from collections.abc import Collection, Sequence
from pathlib import Path

from huggingface_hub.constants import HF_HOME

from megatron_alive.base.errors import ServerError, UserError, collecting
from megatron_alive.base.stop import Stop
from megatron_alive.base.terminal import warn
from megatron_alive.checkpoint.fingerprint import checked_weight_files
from megatron_alive.config.benchmarks import kept_out_benchmarks, names_heldout
from megatron_alive.config.keys import with_values
from megatron_alive.config.recipes import overrides_in, read_and_warn, read_config
from megatron_alive.config.rules import endpoint_problems
from megatron_alive.config.schema import Config, DataConfig, EvalConfig
from megatron_alive.config.serving import device_problems, uncorrected_problems
from megatron_alive.config.variants import resolve
from megatron_alive.corpus.files import hub_name
from megatron_alive.corpus.index import copy_index, usual_cache
from megatron_alive.corpus.source import open_sources
from megatron_alive.driver.decontamination import questions_to_keep_out
from megatron_alive.driver.inputs import Inputs, sandbox_problems
from megatron_alive.driver.preflight import quick_checks, settled
from megatron_alive.driver.selfplay_source import probe_endpoint
from megatron_alive.evaluation.folder import BASE, MODEL
from megatron_alive.evaluation.opening import open_benchmark
from megatron_alive.launch.cluster import Cluster
from megatron_alive.launch.layouts import with_evaluation_layout, with_hardware
from megatron_alive.launch.paths import disk_paths, is_seen, missing_plugins, unmounted_paths, with_absolute_paths
from megatron_alive.launch.submission import Kind, Submission
from megatron_alive.plan.run import checked_run
from megatron_alive.plan.shipped_models import planned_model
from megatron_alive.process.machine import visible_gpus
from megatron_alive.records.folder import CORPUS_CACHE
from megatron_alive.rollout import cpu_kernels
from megatron_alive.standalone.evaluate import check_what_is_here, open_inputs

SMOKE_SIGNAL_SECONDS = 60  # enough to give the verdict so far, and to delete the weights


def checked_submission(kind: Kind, settings: Sequence[str], cluster: Cluster, dry_run: bool = False) -> Submission:
    """Reads the settings, and returns what `submission_of` does."""
    read = read_config if kind == "evaluation" else read_and_warn
    return submission_of(kind, *read(settings), cluster, dry_run, overrides_in(settings))


def submission_of(
    kind: Kind,
    config: Config,
    known_problems: Sequence[str],
    cluster: Cluster,
    dry_run: bool = False,
    typed: Collection[str] = (),
) -> Submission:
    """Checks the config, and returns it as the job will need it. `typed` are the keys that were given as `key=value`.

    Over SSH, and for a dry run, the model and the corpus need not be within reach.
    """
    problems = list(known_problems)
    if kind == "evaluation":
        config = with_evaluation_layout(config, cluster, typed=typed)
    else:
        config = with_hardware(settled(config), cluster, typed)
    if not cluster.is_local:
        with collecting(problems):
            _ = Submission(kind, config, cluster).placement  # Raises if the layout does not suit the nodes.
        if kind != "evaluation" and any(model.servers for model in resolve(config).models):
            problems += device_problems(config, on_gpu=cluster.gpus_per_node > 0)
    if kind == "smoke test" and config.teacher.stage != "live":
        problems.append("--smoke rehearses live steps. Leave out teacher.stage, or set teacher.warmup_steps=0.")
    if cluster.ssh.host:
        for key, path in disk_paths(config).items():
            if not path.startswith("/"):
                problems.append(f"{key} is {path!r}, but over SSH it must be an absolute path on the cluster.")
    else:
        config = with_absolute_paths(config)
        problems += _missing_image(cluster)
    if not (cluster.ssh.host or cluster.container_image or cluster.setup or dry_run):  # Otherwise only a node can tell.
        problems += sandbox_problems(config, is_evaluation=kind == "evaluation")

    if cluster.ssh.host or dry_run:
        _check_out_of_reach(kind, config, cluster, problems)
    else:
        config = _fetched(kind, config, cluster, problems)
    if cluster.container_image:
        config = _prepared_for_container(kind, config, cluster, dry_run)
    if kind == "smoke test":
        config = with_values(config, {"run.dir": f"{config.run.dir}-smoke-{secrets.token_hex(4)}"})
        cluster = cluster.model_copy(update={"time": cluster.smoke_time, "signal_seconds": SMOKE_SIGNAL_SECONDS})

    submission = Submission(kind, config, cluster)
    has_gpus = visible_gpus() if cluster.is_local else cluster.gpus_per_node
    if has_gpus and submission.plan:  # Only a warning: it is an estimate, and plan.gpu need not be the cluster's GPU.
        hardware = f"the {config.plan.gpu}" if config.plan.gpu else "its nodes"
        for shortfall in submission.plan.shortfalls:
            warn(f"By `alive plan`, this run does not fit {hardware}. {shortfall}")
    return submission


def _missing_image(cluster: Cluster) -> list[str]:
    """An image on a file system that this machine lacks altogether may be on the nodes, and gets only a warning."""
    image = cluster.container_image
    is_file = image.startswith(("/", "./", "../", "~")) or image.endswith((".sqsh", ".squashfs", ".sif"))
    if "://" in image or not (is_file or cluster.uses_apptainer):
        return []
    if os.path.exists(cluster.image):  # noqa: PTH110 (Path.exists raises where a folder may not be read)
        return []
    problem = f"container_image is {image!r}, which does not exist here. docs/scale/launching.md says how to build it."
    if Path(*Path(cluster.image).parts[:2]).exists():
        return [problem]
    warn(problem)
    return []


def _check_out_of_reach(kind: Kind, config: Config, cluster: Cluster, problems: list[str]) -> None:
    """Checks what it can without the weights or the corpus, and raises with that and the `problems` so far."""
    run = resolve(config)
    problems = problems + missing_plugins(run)
    if kind == "evaluation":
        check_what_is_here(config, problems, shares_files=not cluster.ssh.host)
        return
    problems += endpoint_problems(run.endpoints())
    problems += uncorrected_problems(config)
    try:
        planned_model(config.model.path)
    except UserError:
        if problems:
            raise UserError(*problems) from None
        warn(f"{config.model.path} is out of reach here, so the layout and lengths are not checked yet.")
    else:
        checked_run(config, problems)


def _fetched(kind: Kind, config: Config, cluster: Cluster, problems: list[str]) -> Config:
    """Checks and fetches the inputs. Returns the config with each model's name replaced by its folder."""
    if kind == "evaluation":
        models = open_inputs(config, problems).models
        base = str(models[BASE].folder) if config.eval.base else ""
        config = with_values(config, {"model.path": str(models[MODEL].folder), "eval.base": base})
    elif cluster.is_local:  # Such a job is not offline.
        quick_checks(config, problems)
    else:
        config = _fetched_for_training(quick_checks(config, problems), has_setup=bool(cluster.setup))
    on_cpus = not (cluster.is_local or cluster.gpus_per_node or cluster.container_image)
    if config.generates and on_cpus and not cpu_kernels.has_own_kernels():
        cpu_kernels.ensure_library()
    return config


def _fetched_for_training(inputs: Inputs, has_setup: bool) -> Config:
    config, run = inputs.config, inputs.resolved
    for opened in inputs.models:
        try:
            checked_weight_files(opened.folder, opened.architecture)
        except UserError as error:
            if Path(opened.model.path).exists():
                raise
            raise UserError(*error.problems, "Jobs run offline: run `alive prepare` first.") from None
    # Reading these fetches any that are on the hub and not here yet.
    for source in open_sources(config.data) if config.reads_corpus else []:
        source.stamp()
    benchmarks = [open_benchmark(name, config.eval) for name in run.benchmarks]
    if config.reads_corpus:
        questions_to_keep_out(config, benchmarks)
    for name, endpoint in run.endpoints(inputs.folder.saved_step()).items():
        if has_setup and endpoint.key_source and endpoint.key_source not in os.environ:
            warn(f"The {name} is not tried before the job: {endpoint.key_source} is unset here, and setup may set it.")
            continue
        try:
            probe_endpoint(name, endpoint.model_copy(update={"patience_seconds": 0}), Stop())
        except ServerError as error:  # The nodes may reach what this machine does not.
            warn(str(error))
    return with_values(config, {f"{opened.model.path_key}.path": str(opened.folder) for opened in inputs.models})


def _prepared_for_container(kind: Kind, config: Config, cluster: Cluster, dry_run: bool) -> Config:
    """Checks that the container will see every path, and gives the corpus's index a folder that is mounted."""
    is_here = not cluster.ssh.host
    needs_index_folder = not config.data.cache and (kind != "evaluation" or names_heldout(config.eval))
    if needs_index_folder:  # A container's own home folder may not outlast it.
        keeps_usual = is_here and is_seen(str(usual_cache()), cluster.mounts, to_write=True)
        cache = usual_cache() if keeps_usual else Path(config.run.dir, CORPUS_CACHE)
        config = with_values(config, {"data.cache": str(cache)})
    paths = {"run.dir": config.run.dir} | disk_paths(config)
    if is_here and _reads_from_hub(config.data, config.eval):
        paths["HF_HOME"] = HF_HOME
    unmounted = list(unmounted_paths(paths, cluster.mounts))
    if unmounted and not dry_run:
        raise UserError(*unmounted)
    for problem in unmounted:
        warn(problem)
    if needs_index_folder and not is_here:
        warn(
            "data.cache is not set, so the job will read the whole corpus again while it holds its GPUs. Set it "
            "to a mounted folder, here and for `alive prepare` on the cluster."
        )
    elif needs_index_folder and config.reads_corpus and not dry_run:
        for source in open_sources(config.data):
            copy_index(source, usual_cache(), Path(config.data.cache))
    return config


def _reads_from_hub(data: DataConfig, evaluation: EvalConfig) -> bool:
    """Tells whether the corpus or a benchmark comes from the hub, and so lies in HF_HOME."""
    if any(hub_name(source.path) if source.path else source.preset for source in data.sources or [data]):
        return True
    return any(not path or hub_name(path) for path in kept_out_benchmarks(evaluation).values())
