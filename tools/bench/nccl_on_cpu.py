"""Publishing by NCCL without a GPU. Our binding and vLLM's engine run as they are, over nccl_on_cpu.c."""

import os
import runpy
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from megatron_alive.actor.control import command
from megatron_alive.actor.patches.cpu import give_torch, torch_without_cuda
from megatron_alive.base.stop import Stop
from megatron_alive.config.keys import with_values
from megatron_alive.config.schema import Config
from megatron_alive.driver.inputs import ModelInputs
from megatron_alive.driver.policies import Policies
from megatron_alive.driver.processes import running_policies
from megatron_alive.process.placement import local_placement
from megatron_alive.records.folder import RunFolder
from megatron_alive.rollout import nccl

MODULE = "tools.bench.nccl_on_cpu"
# vLLM's setting, which the ranks here follow too.
LIBRARY_VARIABLE = "VLLM_NCCL_SO_PATH"


@contextmanager
def started_with_nccl(config: Config, inputs: ModelInputs) -> Iterator[Policies]:
    """Ranks and servers on the CPU, started as `alive train` starts them."""
    with tempfile.TemporaryDirectory() as run:
        library, source = Path(run, "libnccl-on-cpu.so"), Path(__file__).with_suffix(".c")
        subprocess.run(["gcc", "-O2", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", library, source], check=True)
        added = {
            LIBRARY_VARIABLE: str(library),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.getenv("PYTHONPATH")])),
            "CUDA_VISIBLE_DEVICES": "",
        }
        arguments = (*config.rollout.arguments, "--worker-extension-cls=tools.bench.nccl_on_cpu_server.Nothing")
        config = with_values(config, {"rollout.arguments": arguments})
        placement = local_placement([inputs.model], config.rollout, gpus=[])
        placement = replace(placement, sharing=replace(placement.sharing, transport="nccl"))
        for process in placement.processes:
            process.environment.update(added)
        with (
            patch.object(command, "RANK_MODULE", MODULE),
            running_policies(config, [inputs], placement, RunFolder(run), Stop()) as policies,
        ):
            yield policies


if __name__ == "__main__":  # as a rank
    nccl.LIBRARY = os.environ[LIBRARY_VARIABLE]
    give_torch(torch_without_cuda("cpu"), nccl.__name__)
    runpy.run_module(command.RANK_MODULE, run_name="__main__")
