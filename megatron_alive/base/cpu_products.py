"""Has torch multiply float32 matrices with its oneDNN, on the CPUs where its MKL takes twice as long."""

import os
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# oneDNN compiles a kernel for each new shape, which a small product does not repay.
FEWEST_MULTIPLICATIONS = 2**22
# Each takes most of a megabyte. torch and oneDNN both keep them, by default 1,024.
KEPT_KERNELS = {"LRU_CACHE_CAPACITY": "128", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128"}
_KERNELS = torch.library.Library("aten", "IMPL")


def mkl_is_slow() -> bool:
    """MKL does not use AVX-512 on AMD's processors."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


@cache  # A kernel is registered once.
def use_faster_products() -> None:
    """Applies to the whole process. torch's own setting for oneDNN would also allow it to round the factors."""
    if mkl_is_slow():
        for name, value in KEPT_KERNELS.items():
            os.environ.setdefault(name, value)
        _replace("mm", _product)
        _replace("mm.out", lambda left, right, out: out.resize_(len(left), right.shape[1]).copy_(_product(left, right)))
        _replace("addmm_", lambda total, left, right: total.add_(_product(left, right)))


def _replace(name: str, faster: Callable[..., Tensor]) -> None:
    plain = torch.library.get_kernel(f"aten::{name}", "CPU")

    def kernel(keys: Any, *tensors: Tensor, **options: Any) -> Any:
        if options.keys() <= {"out"} and _suits(*tensors[-2:]):
            return faster(*tensors, **options)
        return plain.call_boxed(keys, *tensors, **options)

    with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is replaced.
        _KERNELS.impl(name, kernel, "CPU", with_keyset=True)


def _suits(left: Tensor, right: Tensor) -> bool:
    are_matrices = left.dim() == right.dim() == 2 and left.dtype == right.dtype == torch.float32
    return are_matrices and left.shape[1] == len(right) and len(left) * right.numel() >= FEWEST_MULTIPLICATIONS


def _product(left: Tensor, right: Tensor) -> Tensor:
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, weight, None, "none", [], "")
