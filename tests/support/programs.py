"""Debian's and conda-forge's programs that tests need."""

import os
import shutil
import subprocess

import pytest
from filelock import FileLock

from megatron_alive.base.disk import cache_folder

PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
APPTAINER_VERSION = "1.4.5"


def install_programs(programs):
    """Without letting Debian start or enable their services, which would listen outside the namespaces."""
    missing = [package for program, package in programs.items() if not shutil.which(program, path=PATH)]
    if missing and (os.geteuid() or not shutil.which("apt-get")):
        pytest.skip(f"needs {', '.join(missing)}")
    if missing:
        script = """
            for hidden in /run /etc/systemd/system; do [ ! -d $hidden ] || mount -t tmpfs tmpfs $hidden; done
            apt-get update && apt-get install --yes --no-install-recommends "$@"
        """
        command = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "sh", "-c", script, "sh", *missing]
        environment = os.environ | {"PATH": PATH, "DEBIAN_FRONTEND": "noninteractive", "RUNLEVEL": "1"}
        cache_folder().mkdir(parents=True, exist_ok=True)
        with FileLock(cache_folder() / "apt.lock"):  # The other worker may be installing too.
            subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, check=True)


def install_apptainer():
    """Returns the folder of a private Apptainer, whose containers get no privileges even when root starts them."""
    prefix = cache_folder() / f"apptainer-{APPTAINER_VERSION}"
    cache_folder().mkdir(parents=True, exist_ok=True)
    with FileLock(cache_folder() / "apptainer.lock"):
        if not (prefix / ".ready").exists():
            if not shutil.which("micromamba"):
                pytest.skip("needs micromamba, to install Apptainer")
            shutil.rmtree(prefix, ignore_errors=True)
            source = ["--override-channels", "--channel", "conda-forge", f"apptainer={APPTAINER_VERSION}"]
            subprocess.run(["micromamba", "create", "--quiet", "--yes", "--prefix", prefix, *source], check=True)
            settings = prefix / "etc/apptainer/apptainer.conf"
            settings.write_text(settings.read_text().replace("capabilities = full", "capabilities = no"))
            (prefix / ".ready").touch()
    return prefix / "bin"
