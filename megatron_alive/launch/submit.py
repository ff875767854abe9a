"""`alive launch`: checks and stages a run, and has NeMo-Run start it."""

import json
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_alive.base.errors import RunError, UserError, collecting
from megatron_alive.base.terminal import say
from megatron_alive.launch.checks import checked_config
from megatron_alive.launch.cluster import Cluster, read_cluster
from megatron_alive.launch.jobs import Job, check_jobs_file
from megatron_alive.launch.launcher import ensure_launcher, launcher_environment
from megatron_alive.launch.overview import describe_job
from megatron_alive.launch.resources import largest_node
from megatron_alive.launch.staging import stage
from megatron_alive.launch.submission import Submission

LOG_LINES_SHOWN = 12
SMOKE_SIGNAL_SECONDS = 60  # enough to give the verdict so far, and to delete the weights
SUBMIT_SECONDS = 1800  # with the upload of the code, and the typing of a password


def launch(settings: Sequence[str], cluster_file: str, dry_run: bool, smoke: bool, evaluates: bool = False) -> int:
    problems: list[str] = []
    cluster = Cluster(executor="local")  # If the file is faulty, the settings are still checked, as in a dry run.
    with collecting(problems):
        cluster = read_cluster(cluster_file)
    with collecting(problems):
        config = checked_config(settings, cluster, dry_run or bool(problems), evaluates)
    if problems:
        raise UserError(*problems)
    if smoke and config.teacher.stage != "live":
        raise UserError("--smoke rehearses live steps. Leave out teacher.stage, or set teacher.warmup_steps=0.")
    if smoke:
        cluster = cluster.model_copy(update={"time": cluster.smoke_time, "signal_seconds": SMOKE_SIGNAL_SECONDS})

    return submit(Submission(config, cluster, smoke, evaluates), dry_run)


def submit(submission: Submission, dry_run: bool = False) -> int:
    """Starts the job. It waits for a local job or a smoke test and returns its exit status; otherwise it returns 0."""
    if not dry_run:
        check_jobs_file()
    python = ensure_launcher()
    cluster = submission.cluster
    is_local = cluster.executor == "local"
    with tempfile.TemporaryDirectory() as scratch, launcher_environment() as environment:
        asks_slurm = not is_local and not (dry_run and cluster.ssh.host)
        staged = stage(submission, Path(tempfile.mkdtemp(dir=scratch)), largest_node(cluster) if asks_slurm else None)
        request = Path(scratch, "request.json")
        request.write_text(json.dumps({"cluster": cluster.model_dump(), "staged": staged, "dry_run": dry_run}))
        nemo = _start_nemo(python, request, cluster, environment, dry_run)
        receipt = _wait_for_receipt(nemo, request, is_local)
        if dry_run:
            _print_scripts(*receipt["scripts"])
            say("\n".join(["", *(f"# {line}" for line in describe_job(submission))]))
            return 0

        job = Job(receipt["id"], receipt["folder"], staged["run_dir"], cluster.executor, cluster.ssh.model_dump())
        job.remember()
        if is_local:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: job.cancel())
        else:
            say(f"Submitted job {job.id} on {staged['nodes']} node(s). Its results will be in {job.run}.")
            say(f"See `alive status {job.id}` and `alive logs {job.id}`; `alive cancel {job.id}` stops it.")
        status = job.follow() if is_local or submission.smoke else 0
        nemo.wait()
        return status


def _start_nemo(
    python: Path, request: Path, cluster: Cluster, environment: dict[str, str], dry_run: bool
) -> subprocess.Popen[bytes]:
    """Runs `launch.nemo` in the launcher's environment. Its log and its receipt will lie beside the request."""
    if not cluster.ssh.host:
        environment = environment | {"NEMORUN_HOME": str(Path(cluster.job_dir).expanduser().absolute())}
    may_ask_for_password = bool(cluster.ssh.host) and not dry_run
    with request.with_suffix(".log").open("w") as log:
        return subprocess.Popen(
            [python, "-P", "-m", "megatron_alive.launch.nemo", request],
            env=environment,
            stdout=None if may_ask_for_password else log,
            stderr=log,
            # A local job gets Ctrl-C only through us, so that it has time to save.
            start_new_session=cluster.executor == "local",
        )


def _wait_for_receipt(nemo: subprocess.Popen[bytes], request: Path, is_local: bool) -> Any:
    receipt = request.with_suffix(".receipt")
    deadline = time.monotonic() + SUBMIT_SECONDS
    while nemo.poll() is None:
        if time.monotonic() > deadline:
            nemo.kill()
            raise RunError(f"Submitting took over {SUBMIT_SECONDS} s. See with `squeue` whether the job was queued.")
        if is_local and receipt.exists() and receipt.read_text():
            break  # NeMo-Run stays for as long as a local job runs.
        time.sleep(0.1)
    if not receipt.exists():
        log = request.with_suffix(".log").read_text().splitlines()
        raise RunError("NeMo-Run could not submit the job:\n" + "\n".join(log[-LOG_LINES_SHOWN:]))
    return json.loads(receipt.read_text())


def _print_scripts(outer_script: str, *node_scripts: str) -> None:
    say(outer_script)
    for script in node_scripts:
        commented = script.strip().replace("\n", "\n#   ")
        say(f"\n# Each node runs:\n#   {commented}")
