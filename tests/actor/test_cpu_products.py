"""oneDNN's products in the place of MKL's, against numpy's in float64."""

import numpy as np
import pytest
import torch

from megatron_alive.base import cpu_products


@pytest.fixture
def products(monkeypatch):
    """Replaces torch's kernels for one test, on any CPU. Gives a list of the products that oneDNN has made."""
    made, product, kernels = [], cpu_products._product, torch.library.Library("aten", "IMPL")
    monkeypatch.setattr(cpu_products, "_product", lambda *factors: made.append(product(*factors)) or made[-1])
    monkeypatch.setattr(cpu_products, "_KERNELS", kernels)
    monkeypatch.setattr(cpu_products, "KEPT_KERNELS", {})
    monkeypatch.setattr(cpu_products, "mkl_is_slow", lambda: True)
    cpu_products.use_faster_products.__wrapped__()
    yield made
    kernels._destroy()


LAYOUTS = {
    "by rows": lambda rows, columns: torch.randn(rows, columns),
    "by columns": lambda rows, columns: torch.randn(columns, rows).T,
    "a slice": lambda rows, columns: torch.randn(rows + 1, 2 * columns)[1:, ::2],
    "one row repeated": lambda rows, columns: torch.randn(columns).expand(rows, columns),
}


def is_exact(ours, expected):
    """Factors that were rounded to TF32 would miss this by far."""
    return np.abs(ours.detach().numpy() - expected).max() < 5e-6 * np.abs(expected).max()


@pytest.mark.parametrize("left_layout", LAYOUTS)
@pytest.mark.parametrize("right_layout", LAYOUTS)
def test_each_form_of_product_keeps_float32s_precision(products, left_layout, right_layout):
    left, right, total = LAYOUTS[left_layout](131, 190), LAYOUTS[right_layout](190, 201), torch.randn(131, 201)
    exact, before = left.double().numpy() @ right.double().numpy(), total.numpy().copy()
    assert is_exact(left @ right, exact)
    assert is_exact(total.addmm_(left, right), before + exact)
    rows = torch.zeros(133, 201)
    torch.mm(left, right, out=rows[1:-1])
    assert is_exact(rows[1:-1], exact) and not rows[[0, -1]].any()
    assert len(products) == 3


def test_gradients_go_through_it_too(products):
    inputs, weight, gradient = torch.randn(3, 200, 200)
    torch.nn.functional.linear(inputs.requires_grad_(), weight.requires_grad_()).backward(gradient)
    assert is_exact(inputs.grad, gradient.double().numpy() @ weight.detach().numpy())
    assert is_exact(weight.grad, gradient.double().numpy().T @ inputs.detach().numpy())
    assert len(products) == 3


def test_what_it_does_not_suit_stays_torchs(products):
    left, right, total = torch.randn(3, 200, 200)
    exact, before = left.double().numpy() @ right.numpy(), total.numpy().copy()
    assert is_exact(total.addmm_(left, right, beta=2, alpha=3), 2 * before + 3 * exact)
    assert is_exact(left.double() @ right.double(), exact)
    assert is_exact(left[:2] @ right, exact[:2])
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        left @ right[1:]
    assert not products
