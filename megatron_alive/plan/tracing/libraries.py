"""Imports Transformer Engine's real Python without its compiled libraries, over kernels that the caller supplies."""

import os
import sys
from collections.abc import Callable, Iterable
from enum import IntEnum
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn
from unittest.mock import MagicMock

import torch

DType = IntEnum(
    "DType",
    "kByte kInt32 kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2 kFloat8E8M0 kFloat4E2M1 kFloat8UE5M3",
    start=0,
)
DTYPES: dict[int, torch.dtype] = {DType.kFloat32: torch.float32, DType.kBFloat16: torch.bfloat16}
AttentionBackend = IntEnum("AttentionBackend", "NVTE_No_Backend NVTE_F16_arbitrary_seqlen NVTE_FP8")
# The answers to what its Python asks of the libraries and of the GPU.
CUBLAS_STREAMS, CUDNN_VERSION, CUBLAS_VERSION = 4, 91900, 130100
H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3", total_memory=80 * 10**9, major=9, minor=0, multi_processor_count=132
)


class _Absent(type):
    """A kernel, class or enumeration that Transformer Engine's Python names, but our layers should never use."""

    def __getattr__(cls, name: str) -> int:
        if name.startswith("__"):
            raise AttributeError(name)
        return hash(name) % 2**16

    def __call__(cls, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(f"The compiled {cls.__name__} has no stand-in.")


def _module(name: str, **names: Any) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(names, __spec__=ModuleSpec(name, None))
    return module


def _compiled_module(name: str, **names: Any) -> None:
    """Makes a module that has these names, and in which any other raises when it is called."""

    def absent(attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        return vars(module).setdefault(attribute, _Absent(attribute, (), {}))

    module = _module(name, **names, __getattr__=absent)


def import_transformer_engine(folder: Path, kernels: Iterable[Callable[..., Any]]) -> None:
    """Imports the package in `folder`, with each of `kernels` under its own name. Call it before Megatron's import."""
    by_name = {kernel.__name__: kernel for kernel in kernels}
    _compiled_module(
        "transformer_engine_torch",
        **by_name,
        multi_tensor_scale_tensor=by_name["multi_tensor_scale"],
        DType=DType,
        NVTE_Fused_Attn_Backend=AttentionBackend,
        get_num_cublas_streams=lambda: CUBLAS_STREAMS,
        get_cudnn_version=lambda: CUDNN_VERSION,
        get_cublasLt_version=lambda: CUBLAS_VERSION,
        **{name: _Absent(name, (), {}) for name in ("layernorm_fwd", "layernorm_bwd")},  # taken by `import *`
    )
    # Apex's. Megatron lets Transformer Engine add gradients within their products only if this module exists.
    _compiled_module("fused_weight_gradient_mlp_cuda")
    for name in ("onnx", "onnxscript"):  # only for exporting
        sys.modules[name] = MagicMock(__spec__=ModuleSpec(name, None))
    sys.modules["transformer_engine.jax"] = None  # type: ignore[assignment]

    # Importing the package loads its shared libraries. This variable skips the core one. The bindings are loaded by a
    # function of `common`, so that is imported apart first.
    os.environ["NVTE_PROJECT_BUILDING"] = "1"
    sys.path.append(str(folder))
    _module("transformer_engine", __path__=[str(folder / "transformer_engine")])
    common = import_module("transformer_engine.common")
    vars(common)["load_framework_extension"] = lambda _framework: None
    del sys.modules["transformer_engine"]
    import_module("transformer_engine.pytorch")
    vars(sys.modules["transformer_engine"])["common"] = common
