"""Says which packages and kernels the trainer and the servers have. Run as a program, it prints one side's."""

import ctypes
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from megatron_alive.base.errors import RunError
from megatron_alive.base.version import package_versions

IMPORT_SECONDS = 300
# A row of the table of backends that vLLM logs when it has loaded a model.
BACKEND = re.compile(r"\] +(\w[\w ]*?) +\| +\d+ \| (\S[^|]*?) +\|")


def versions_in(python: str) -> dict[str, str]:
    """Returns the versions that an interpreter really loads."""
    try:
        result = subprocess.run([python, "-m", __name__], capture_output=True, text=True, timeout=IMPORT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"{python} did not run: {error}") from None
    if result.returncode:
        raise RunError(f"{python} cannot import torch and this project:\n{result.stderr[-1500:]}")
    return dict(json.loads(result.stdout.splitlines()[-1]))


def server_kernels(log: Path) -> str:
    backends = dict.fromkeys(BACKEND.findall(log.read_text(errors="replace")))
    return ", ".join(f"{layer} {backend}" for layer, backend in backends) or "not in vLLM's log"


def _nccl_version(library: str) -> str:
    version = ctypes.c_int()
    ctypes.CDLL(library).ncclGetVersion(ctypes.byref(version))
    return f"{version.value // 10000}.{version.value // 100 % 100}.{version.value % 100}"


def main() -> None:
    import torch

    versions = {"python": sys.version.split()[0], **package_versions()}
    if torch.version.cuda:
        versions["cuda"] = torch.version.cuda
        versions["nccl"] = _nccl_version("libnccl.so.2")  # By this name it is the one that torch has loaded.
        versions["vllm's nccl"] = _nccl_version(os.environ.get("VLLM_NCCL_SO_PATH") or "libnccl.so.2")
    print(json.dumps(versions))


if __name__ == "__main__":
    main()
