"""Gathers what a job needs: the code as it is now, the settings, and the shell lines."""

import json
import shutil
import sys
from dataclasses import replace
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import megatron_alive
from megatron_alive.base.exit_status import exit_status
from megatron_alive.base.plugins import staged_copy
from megatron_alive.base.version import source_commit
from megatron_alive.config.recipes import conf_folder
from megatron_alive.config.schema import Config
from megatron_alive.evaluation.folder import BASE, MODEL
from megatron_alive.launch import apptainer
from megatron_alive.launch.checks import checked_config
from megatron_alive.launch.cluster import Cluster, asks_for_gpus_itself, parse_cluster, sbatch_options
from megatron_alive.launch.paths import is_mounted, plugin_files, writable
from megatron_alive.launch.resources import Resources, largest_node, resource_options
from megatron_alive.launch.setup_lines import GIVE_UP, receive_exports, run_setup, send_exports
from megatron_alive.launch.shell import quote
from megatron_alive.launch.submission import Submission
from megatron_alive.records.folder import CHECKPOINTS, WARMUP

# These three pieces of shell run in the batch script, outside any container, since only there is Slurm's client.
# `newest` prints how far the run has come: its newest checkpoint, its newest step of a staged warm-up, and the sizes
# of an evaluation's answers.
NEWEST = f"""\
newest() {{
    {{
        for kind in {CHECKPOINTS} {WARMUP}; do ls "$run_dir/$kind" 2>/dev/null | grep -v damaged | tail -n 1; done
        stat -c %s "$run_dir"/{{{BASE},{MODEL}}}/*.jsonl 2>/dev/null || true
    }} | xargs
}}"""
# Each attempt adds what `newest` prints at its start to the file `starts`. At its exit the job requeues itself, unless
# the last two attempts both began where the run still is.
REQUEUE = """\
requeue_while_advancing() {
    # Finished, or stopped by a mistake that another job would meet too.
    grep -qsx '[02]' "$code/exit-${SLURM_RESTART_COUNT:-0}" && return
    [ -e "$code/given-up" ] && return
    # Not after scancel.
    for _ in 1 2 3 4 5 6; do state=$(squeue -h -j "$SLURM_JOB_ID" -o '%T %r') && break; sleep 10; done
    grep -q '^RUNNING\\|TimeLimit' <<< "$state" || return
    if [ "$(tail -n 2 "$code/starts" | grep -cx "at $(newest)")" = 2 ]; then
        echo "Two jobs in a row saved no new step. Giving up." | tee "$code/given-up"
    else
        for _ in 1 2 3 4 5 6; do
            refusal=$(scontrol requeue "$SLURM_JOB_ID" 2>&1) && return
            grep -q disabled <<< "$refusal" && break
            sleep 10
        done
        echo "Slurm refused to requeue the job: $refusal. Repeat the launch command to resume." | tee "$code/given-up"
    fi
}
echo "at $(newest)" >> "$code/starts"
trap : TERM
trap 'set +e; requeue_while_advancing' EXIT"""
# This tells the driver when Slurm's time limit falls, in seconds since the epoch.
JOB_END = 'export ALIVE_JOB_END=$(SLURM_TIME_FORMAT=%s squeue -h -j "$SLURM_JOB_ID" -o %e)'
SRUN_IS_LEFT = (
    "command -v srun > /dev/null || "
    "alive_give_up 'After setup, srun is no longer on the PATH. Add to the PATH, or load the module of Slurm again.'"
)


def stage(submission: Submission, folder: Path, node: Resources | None = None) -> dict[str, Any]:
    """Fills `folder`, which becomes the job's working directory, and returns what NeMo-Run must be told.

    `node` is the cluster's largest, if that is known.
    """
    _copy_code(folder)
    config = submission.config
    _copy_plugins(config, folder)
    run_dir = config.run.dir
    if submission.smoke:
        run_dir += f"-smoke-{folder.name[-8:]}"  # The temporary folder's name ends in random characters.
    submission = replace(submission, config=config.changed("run", dir=run_dir))
    submission.write(folder)

    cluster = submission.cluster
    staged = {"folder": str(folder), "script": _node_script(cluster), "run_dir": run_dir}
    if cluster.executor != "slurm":
        return staged
    options: dict[str, str | bool] = {**resource_options(submission, node)}
    # A site's default may be not to requeue.
    if not submission.smoke and not sbatch_options(cluster).keys() & {"requeue", "no-requeue"}:
        options["requeue"] = True
    batch_lines = _batch_lines(cluster, run_dir, requeues=not submission.smoke)
    if cores := (sbatch_options(cluster) | options).get("cpus-per-task"):  # Some versions of srun do not inherit it.
        batch_lines += f"\nexport SRUN_CPUS_PER_TASK={quote(str(cores))}"
    return staged | {
        "sbatch": options,
        "nodes": len(submission.machines()),
        "gpus_per_node": None if asks_for_gpus_itself(cluster) else submission.gpus_per_machine() or None,
        "mounts": _mounts(cluster),
        "srun_words": _srun_words(cluster),
        "setup_lines": batch_lines,
    }


def _node_script(cluster: Cluster) -> str:
    """Returns the script that each node runs. Its own exports win over those of a container's image."""
    lines = _exports(cluster)
    if cluster.uses_apptainer:
        lines += apptainer.node_lines(cluster)
    if cluster.setup and cluster.executor == "slurm":
        lines += receive_exports(in_container=bool(cluster.container_image))
    elif cluster.setup:  # A local job has no batch script. The file `pid` shows that it is running.
        lines += ["printf $$ > pid", "code=$PWD", "exec 9> /dev/null", GIVE_UP, *run_setup(cluster.setup)]
    lines += [
        'export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"',
        f"exec {quote(_python(cluster))} -m megatron_alive.launch.job",
    ]
    return "\n".join(lines) + "\n"


def _batch_lines(cluster: Cluster, run_dir: str, requeues: bool) -> str:
    """Returns the lines that the batch script runs before srun. The exports here are for `setup` and the runtime."""
    lines = _exports(cluster)
    if cluster.setup or cluster.uses_apptainer:
        lines += ["exec 9>&2", GIVE_UP]
    if cluster.setup:
        lines += run_setup(cluster.setup)
        lines += send_exports(cluster.setup, to_container=bool(cluster.container_image))
        lines.append(SRUN_IS_LEFT)
    if cluster.uses_apptainer:
        lines += apptainer.batch_lines(cluster, _mounts(cluster), _srun_options(cluster))
    lines.append(JOB_END)
    if sbatch_options(cluster).get("no-requeue"):  # NeMo-Run's own `sbatch --requeue` wins over the script's option.
        lines.append('scontrol update JobId="$SLURM_JOB_ID" Requeue=0')
    if requeues:
        lines += [f"run_dir={quote(run_dir)}", NEWEST, REQUEUE]
    return "\n".join(lines)


def _srun_words(cluster: Cluster) -> list[str]:
    """Returns the quoted words that go between NeMo-Run's own options for srun and the node's script."""
    if cluster.uses_apptainer:
        return [*_srun_options(cluster), *apptainer.exec_words(cluster, _mounts(cluster))]
    return _srun_options(cluster)


def _srun_options(cluster: Cluster) -> list[str]:
    words = []
    if cluster.setup or cluster.uses_apptainer:
        words.append("--export=ALL")  # srun would otherwise follow an `sbatch --export=NONE`, which some sites set.
    for name, value in cluster.srun.items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, str):
            words.append(f"{flag}={quote(value)}")
        elif value:
            words.append(flag)
    return words


def _exports(cluster: Cluster) -> list[str]:
    return [f"export {name}={quote(value)}" for name, value in cluster.environment.items()]


def _python(cluster: Cluster) -> str:
    is_slurm = cluster.executor == "slurm"
    if is_slurm and cluster.python:
        return cluster.python
    if (is_slurm and cluster.container_image) or cluster.ssh.host:
        return "python"
    return sys.executable


def _mounts(cluster: Cluster) -> list[str]:
    mounts = list(cluster.mounts)
    # Without this mount the compile caches would end with the container.
    if cluster.container_image and not is_mounted(cluster.node_cache, writable(mounts)):
        mounts.append(f"{cluster.node_cache}:{cluster.node_cache}")
    return mounts


def _copy_plugins(config: Config, folder: Path) -> None:
    """Copies each plugin's own file beside the code. What that file imports must be installed on the nodes."""
    for location, file in plugin_files(config).items():
        if file.is_file():
            shutil.copyfile(file, staged_copy(folder, location))


def _copy_code(folder: Path) -> None:
    """Copies the package with its metadata, through which vLLM finds our plugin and the run records its commit."""
    package = Path(megatron_alive.__file__).parent
    shutil.copytree(package, folder / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(conf_folder(), folder / package.name / "conf", dirs_exist_ok=True)  # A run reads `base-prompts`.
    info = folder / f"megatron_alive-{megatron_alive.__version__}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: megatron-alive\nVersion: {megatron_alive.__version__}\n"
    )
    (info / "entry_points.txt").write_text(distribution("megatron-alive").read_text("entry_points.txt") or "")
    (info / "direct_url.json").write_text(
        json.dumps({"url": "", "vcs_info": {"vcs": "git", "commit_id": source_commit()}})
    )


def main(folder: str, cluster_values: str, *settings: str) -> None:
    """Checks and stages a run for `nemo.add_training`, which runs where this package's dependencies are absent."""
    cluster = parse_cluster(json.loads(cluster_values))
    config = checked_config(settings, cluster, dry_run=False)
    staged = stage(
        Submission(config, cluster, smoke=False),
        Path(folder),
        largest_node(cluster) if cluster.executor == "slurm" else None,
    )
    print(json.dumps(staged))


if __name__ == "__main__":
    sys.exit(exit_status(lambda: main(*sys.argv[1:])))
