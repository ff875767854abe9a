"""Each fused function, compiled, against its own lines."""

from functools import partial

import pytest
import torch
from torch.autograd import DeviceType

from megatron_alive.actor import activation, gathering, logprobs, norms, products, rotary
from megatron_alive.actor.fusion import FEWEST_ROWS, Fused
from tests.support.attention import DEVICE

pytestmark = [pytest.mark.slow, pytest.mark.gpu_path, pytest.mark.filterwarnings("ignore")]


def values(*shape):
    return torch.randn(shape, device=DEVICE).bfloat16()


def factors(rows):
    return torch.rand(rows, 1, device=DEVICE) + 0.5


INPUTS = {
    norms._normalise: lambda rows: (values(rows, 2048), values(2048), 1e-6),
    norms._rows_gradient: lambda rows: (values(rows, 2048), values(rows, 2048), factors(rows), values(2048)),
    norms._weight_gradient: lambda rows: (values(rows, 2048), values(rows, 2048), factors(rows)),
    rotary._rotate: lambda rows: (values(rows, 4, 128), values(rows, 1, 64), values(rows, 1, 64)),
    activation._activate: lambda rows: (values(rows, 1536),),
    activation._input_gradient: lambda rows: (values(rows, 1536), values(rows, 768)),
    activation.weighted_swiglu: lambda rows: (values(rows, 1536), factors(rows)),
    activation.weighted_swiglu_backward: lambda rows: (values(rows, 1536), factors(rows), values(rows, 768)),
    gathering._sum_copies: lambda rows: (values(8 * rows, 256), torch.randperm(8 * rows, device=DEVICE).view(-1, 8)),
    products._add: lambda rows: (values(rows, 256).float(), values(rows, 256)),
    logprobs._log_sum_exp: lambda rows: (values(rows, 9001), factors(rows)),
    logprobs._to_scaled_softmax: lambda rows: (values(rows, 9001), factors(rows), factors(rows), factors(rows)),
}
each_function = pytest.mark.parametrize("fused", INPUTS, ids=lambda fused: fused.function.__name__)


def results(function, inputs):
    """What it returns, or else the input that it changes."""
    returned = function(*inputs)
    if returned is None:
        return [inputs[0]]
    return list(returned) if isinstance(returned, tuple) else [returned]


def assert_compiles_once_to_the_exact_values(fused):
    compiled = Fused(fused.function, fused.kernels)
    torch.manual_seed(0)
    for rows in (FEWEST_ROWS + 744, FEWEST_ROWS + 1, 2000):
        inputs = INPUTS[fused](rows)
        exact = [v.float().clone() if torch.is_tensor(v) and v.is_floating_point() else v for v in inputs]
        with torch.compiler.set_stance("default" if rows == FEWEST_ROWS + 744 else "fail_on_recompile"):
            for ours, right in zip(results(compiled, inputs), results(fused.function, exact), strict=True):
                assert (ours - right).norm() / right.norm() < 0.005  # a few roundings to bf16
    return compiled


@pytest.fixture(autouse=True)
def enabled(monkeypatch):
    monkeypatch.setattr(Fused, "is_enabled", True)
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    torch.compiler.reset()


def test_these_are_all_the_fused_functions():
    modules = activation, gathering, logprobs, norms, products, rotary
    assert {value for module in modules for value in vars(module).values() if isinstance(value, Fused)} == set(INPUTS)


@each_function
def test_it_is_one_graph_for_any_number_of_rows(monkeypatch, fused):
    """All of the compiler runs but its last stage, which writes and builds the kernels."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True))
    assert_compiles_once_to_the_exact_values(fused)


@pytest.mark.extended
@pytest.mark.parity
@each_function
def test_its_kernels_are_right_and_on_a_gpu_no_more_than_a_trace_counts(fused):
    compiled = assert_compiles_once_to_the_exact_values(fused)
    inputs = INPUTS[fused](1500)
    with torch.profiler.profile() as recorded:
        compiled(*inputs)
        torch.get_device_module(DEVICE).synchronize()
    launched = [event.name for event in recorded.events() if event.device_type == DeviceType.CUDA]
    kernels = [name for name in launched if not name.startswith("## Call")]
    assert len(kernels) <= fused.kernels, kernels
