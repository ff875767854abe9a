"""Each fused function, compiled, against its own lines."""

from functools import partial

import pytest
import torch
from torch.autograd import DeviceType

from megatron_alive.actor.torch_layers.fusion import FEWEST_ROWS, Fused
from tests.support.attention import DEVICE
from tests.support.fused import CASES, Rows, assert_same_as_its_lines, fused_functions

pytestmark = [pytest.mark.slow, pytest.mark.gpu_path, pytest.mark.filterwarnings("ignore")]
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def inputs(case, rows):
    return case.inputs(Rows(rows, DEVICE, narrowing=1 if torch.cuda.is_available() else 16))


def assert_compiles_once_to_the_exact_values(case):
    compiled = Fused(case.fused.function, case.fused.kernels)
    torch.manual_seed(0)
    for rows in (1000, FEWEST_ROWS + 1, 2000):
        with torch.compiler.set_stance("default" if rows == 1000 else "fail_on_recompile"):
            assert_same_as_its_lines(compiled, compiled.function, inputs(case, rows))
    return compiled


@pytest.fixture(autouse=True)
def enabled(monkeypatch):
    monkeypatch.setattr(Fused, "is_enabled", True)
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    torch.compiler.reset()


def test_every_fused_function_has_a_case():
    assert fused_functions() == {case.fused for case in CASES.values()}


@each_case
def test_it_is_one_graph_for_any_number_of_rows(monkeypatch, case):
    """All of the compiler runs but its last stage, which writes and builds the kernels."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True))
    assert_compiles_once_to_the_exact_values(case)


@pytest.mark.extended
@pytest.mark.parity
@each_case
def test_its_kernels_are_right_and_on_a_gpu_no_more_than_a_trace_counts(case):
    compiled = assert_compiles_once_to_the_exact_values(case)
    arguments = inputs(case, 1500)
    with torch.profiler.profile() as recorded:
        compiled(*arguments)
        torch.get_device_module(DEVICE).synchronize()
    launched = [event.name for event in recorded.events() if event.device_type == DeviceType.CUDA]
    kernels = [name for name in launched if not name.startswith("## Call")]
    assert len(kernels) <= case.fused.kernels, kernels
