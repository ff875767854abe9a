"""Hands a staged run to NeMo-Run. This runs in the launcher's environment, so it imports nothing else of ours."""

import atexit
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import nemo_run as run

NAME = "alive"
# Where an executor sets one of these, the run does not ask for cores or memory itself.
RESOURCE_OPTIONS = ("exclusive", "cpus_per_task", "cpus_per_gpu", "mem", "mem_per_cpu", "mem_per_gpu")


def add_training(experiment: run.Experiment, executor: run.SlurmExecutor | run.LocalExecutor, *settings: str) -> str:
    """Adds a run to an experiment, and returns its task's name. `settings` are those of `alive train`.

    The run is checked first. A Slurm executor's nodes, tasks, packager and retries are set here, from the recipe,
    and so are its cores and memory unless it has its own.
    """
    cluster = _cluster_settings(executor)
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    command = [os.environ["ALIVE_PYTHON"], "-m", "megatron_alive.launch.staging", folder, json.dumps(cluster)]
    staging = subprocess.run([*command, *settings], stdout=subprocess.PIPE)
    if staging.returncode:
        sys.exit(staging.returncode)
    return _add(experiment, executor, json.loads(staging.stdout))


def _cluster_settings(executor: run.SlurmExecutor | run.LocalExecutor) -> dict[str, Any]:
    """Describes an executor as a cluster file would."""
    if not isinstance(executor, run.SlurmExecutor):
        return {"executor": "local"}
    cluster = {
        "account": executor.account,
        "gpus_per_node": executor.gpus_per_node or 0,
        "processes_per_node": executor.ntasks_per_node,
        "container_image": executor.container_image,
        "mounts": executor.container_mounts,
        "partition": executor.partition,
    }
    own_options = {name: getattr(executor, name) for name in RESOURCE_OPTIONS if getattr(executor, name)}
    own_options |= executor.additional_parameters or {}
    cluster["sbatch"] = {
        name: value
        for name, value in own_options.items()
        if name.replace("-", "_") in RESOURCE_OPTIONS or "requeue" in name
    }
    tunnel = executor.tunnel
    if isinstance(tunnel, run.SSHTunnel):
        ssh = {"host": tunnel.host, "user": tunnel.user, "port": tunnel.port or 22, "identity": tunnel.identity or ""}
        cluster |= {"ssh": ssh, "job_dir": tunnel.job_dir}
    return cluster


def _add(experiment: run.Experiment, executor: Any, staged: dict[str, Any]) -> str:
    """Adds what `staging.stage` returned to the experiment, and returns the task's name."""
    executor = executor.clone()
    if isinstance(executor, run.SlurmExecutor):
        _configure_slurm(executor, staged)
    task_name = f"{NAME}{len(experiment.jobs)}" if experiment.jobs else NAME
    name = experiment.add(run.Script(inline=staged["script"]), executor=executor, name=task_name)
    if isinstance(executor, run.SlurmExecutor):
        # Only the experiment's own copy of the executor knows where the job will lie.
        added = experiment.jobs[-1].executor
        code = Path(added.tunnel.job_dir, name, "code")
        added.setup_lines = "\n".join([added.setup_lines or "", f"code={code}", staged["setup_lines"]])
    return str(name)


def _configure_slurm(executor: run.SlurmExecutor, staged: dict[str, Any]) -> None:
    executor.nodes = staged["nodes"]
    executor.gpus_per_node = staged["gpus_per_node"]
    executor.ntasks_per_node = 1
    executor.packager = run.PatternPackager(include_pattern=f"{staged['folder']}/*", relative_path=staged["folder"])
    # NeMo-Run writes the image, the mounts and srun_args into the srun line as they are.
    if executor.container_image:
        executor.container_image = shlex.quote(executor.container_image)
    executor.container_mounts = [shlex.quote(mount) for mount in staged["mounts"]]
    executor.srun_args = [*(executor.srun_args or []), *staged["srun_words"]]
    options = {name.replace("-", "_"): value for name, value in staged["sbatch"].items()}
    executor.additional_parameters = options | (executor.additional_parameters or {})
    executor.retries = 0  # NeMo-Run would requeue whether or not the run advances.


def _slurm_executor(cluster: dict[str, Any]) -> run.SlurmExecutor:
    ssh = cluster["ssh"]
    tunnel = run.LocalTunnel(job_dir="")  # NeMo-Run's own folder, where it writes the script
    if ssh["host"]:
        identity = str(Path(ssh["identity"]).expanduser()) if ssh["identity"] else None
        tunnel = run.SSHTunnel(job_dir=cluster["job_dir"], **(ssh | {"identity": identity}))
    # To NeMo-Run an image means pyxis. Apptainer is among the words that follow srun.
    pyxis_image = cluster["container_image"] if cluster["container_runtime"] == "pyxis" else ""
    return run.SlurmExecutor(
        account=cluster["account"],
        partition=cluster["partition"] or None,
        time=cluster["time"],
        signal=f"TERM@{cluster['signal_seconds']}" if cluster["signal_seconds"] else None,
        container_image=pyxis_image or None,
        container_mounts=cluster["mounts"],
        # NeMo-Run spells its own options with underscores, and only an equal key replaces one.
        additional_parameters={
            key.replace("-", "_"): value for key, value in cluster["sbatch"].items() if value is not False
        },
        job_name_prefix="megatron-",
        poll_estimated_start_time=False,
        tunnel=tunnel,
    )


def main(request_file: Path, receipt: Path) -> None:
    """Submits the job that the request describes. The receipt has its id and folder or, for a dry run, its scripts."""
    request = json.loads(request_file.read_text())
    cluster = request["cluster"]
    is_slurm = cluster["executor"] == "slurm"
    quiet = {"log_level": "ERROR", "clean_mode": True, "enable_goodbye_message": False, "skip_status_at_exit": True}
    with run.Experiment(NAME, **quiet) as experiment:
        executor = _slurm_executor(cluster) if is_slurm else run.LocalExecutor()
        name = _add(experiment, executor, request["staged"])
        job = experiment.jobs[0]
        here = Path(job.executor.experiment_dir)
        folder = Path(job.executor.tunnel.job_dir if is_slurm else here, name)
        if request["dry_run"]:
            experiment.dryrun(log=False, delete_exp_dir=False)
            scripts = [*here.glob("*_sbatch.sh"), here / name / "scripts" / f"{name}.sh"]
            receipt.write_text(json.dumps({"scripts": [path.read_text() for path in scripts]}))
            shutil.rmtree(here)
            return
        experiment.run(detach=is_slurm)
        receipt.write_text(json.dumps({"id": job.handle.rpartition("/")[2], "folder": str(folder)}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
