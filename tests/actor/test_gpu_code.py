"""Each fused function, compiled for GPUs at the recipes' widths. That needs no GPU, and nothing runs on one."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from megatron_alive.actor.patches.cpu import skip_gpu_imports
from tests.support.fused import CASES, TOKENS
from tests.support.gpu import compiler

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    """Calls a function in the compiler's own process."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), skip_gpu_imports) as process:
            process.submit(compiler.start, tmp_path_factory.mktemp("compiled")).result()
            yield lambda function, *arguments: process.submit(function, *arguments).result()


@pytest.mark.parametrize("architecture", compiler.GPUS, ids="sm_{}".format)
@pytest.mark.parametrize("name", CASES)
def test_it_becomes_machine_code_in_no_more_launches_than_it_declares(apart, name, architecture):
    kernels = apart(compiler.build, name, architecture)
    assert 1 <= len(kernels) <= CASES[name].fused.kernels
    for assembly, machine_code in kernels:
        assert f".target sm_{architecture}" in assembly
        assert machine_code.startswith(b"\x7fELF")


@pytest.mark.extended
@pytest.mark.parametrize("name", CASES)
def test_its_kernels_for_an_h100_give_the_values_of_its_lines_in_tritons_interpreter(apart, name):
    # A sum over rows is split into 64 parts, and 67 rows give a part more than one. Logits are too wide for so many.
    rows = 67 if CASES[name].rows >= TOKENS else 7
    apart(compiler.assert_right_in_the_interpreter, name, 90, rows)
