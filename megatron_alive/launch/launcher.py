"""The launcher's environment. NeMo-Run needs a version of a package that vLLM's own requirements exclude."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from megatron_alive.base.disk import cache_folder
from megatron_alive.base.errors import RunError, UserError
from megatron_alive.base.tasks import POLL_SECONDS
from megatron_alive.launch.cluster import Cluster

LOCK = Path(__file__).with_name("launcher.lock")
LOG_LINES_SHOWN = 12
SUBMIT_SECONDS = 1800  # with the upload of the code, and the typing of a password


def ensure_launcher() -> Path:
    """Returns the launcher's Python interpreter, and builds its environment on first use."""
    digest = hashlib.sha256(LOCK.read_bytes() + os.fsencode(Path(sys.executable).resolve())).hexdigest()[:8]
    folder = cache_folder() / f"launcher-{digest}"
    python = folder / "bin" / "python"
    ready = folder / ".ready"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not ready.exists():
            print(f"Installing NeMo-Run, once, into {folder}", file=sys.stderr)
            if uv := shutil.which("uv", path=f"{Path(sys.executable).parent}:{os.environ.get('PATH', '')}"):
                _run(uv, "venv", "--clear", "--python", sys.executable, folder)
                _run(uv, "pip", "install", "--python", python, "--compile-bytecode", "--no-deps", "-r", LOCK)
            else:
                _run(sys.executable, "-m", "venv", "--clear", folder)
                _run(python, "-m", "pip", "install", "--no-deps", "-r", LOCK)
            ready.touch()
    return python


@contextmanager
def launcher_environment() -> Iterator[dict[str, str]]:
    """Yields variables under which this package can be imported, but none of the packages installed beside it."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "megatron_alive").symlink_to(Path(__file__).parents[1])
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        # A local job stops when its parent is gone.
        yield os.environ | {"PYTHONPATH": path, "ALIVE_PYTHON": sys.executable, "ALIVE_PARENT": str(os.getpid())}


@contextmanager
def handed_to_nemo(cluster: Cluster, staged: dict[str, Any], dry_run: bool) -> Iterator[dict[str, Any]]:
    """Has `launch.nemo` submit a staged job, and yields its receipt. It stays for as long as a local job runs."""
    python = ensure_launcher()
    with tempfile.TemporaryDirectory() as scratch, launcher_environment() as environment:
        request, receipt, log = (Path(scratch, name) for name in ("request", "receipt", "log"))
        request.write_text(json.dumps({"cluster": cluster.model_dump(), "staged": staged, "dry_run": dry_run}))
        if not cluster.ssh.host:
            environment["NEMORUN_HOME"] = str(Path(cluster.job_dir).expanduser().absolute())
        may_ask_for_password = bool(cluster.ssh.host) and not dry_run
        with log.open("w") as output:
            nemo = subprocess.Popen(
                [python, "-P", "-m", "megatron_alive.launch.nemo", request, receipt],
                env=environment,
                stdout=None if may_ask_for_password else output,
                stderr=output,
                # A local job gets Ctrl-C only through us, so that it has time to save.
                start_new_session=cluster.is_local,
            )
        deadline = time.monotonic() + SUBMIT_SECONDS
        while nemo.poll() is None and not (cluster.is_local and receipt.exists() and receipt.read_text()):
            if time.monotonic() > deadline:
                nemo.kill()
                raise RunError(f"Submitting took over {SUBMIT_SECONDS} s. See with `squeue` whether it was queued.")
            time.sleep(POLL_SECONDS)
        if not receipt.exists():
            last_lines = log.read_text().splitlines()[-LOG_LINES_SHOWN:]
            raise RunError("\n".join(["NeMo-Run could not submit the job:", *last_lines]))
        yield json.loads(receipt.read_text())
        nemo.wait()


def _run(*command: str | Path) -> None:
    environment = dict(os.environ)
    if index := environment.get("PIP_INDEX_URL"):
        environment.setdefault("UV_DEFAULT_INDEX", index)  # uv does not read pip's setting.
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise UserError(f"NeMo-Run could not be installed. PIP_INDEX_URL names another index.\n{result.stderr[-1500:]}")
