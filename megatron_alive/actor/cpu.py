"""Lets the unedited Megatron-Core run where there is no GPU. With CUDA present this module does nothing."""

import contextlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

ALLOCATORS = ("zeros", "ones", "empty", "tensor", "full", "arange")


class _Overlay(ModuleType):
    """A module with some names replaced."""

    def __init__(self, module: ModuleType, **replaced: Any) -> None:
        super().__init__(module.__name__)
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _Inert:
    """A CUDA stream or event: on a CPU all work is in order already."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, name: str) -> type["_Inert"]:
        return _Inert


class _DeviceType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.device)

    def __call__(cls, *where: Any) -> torch.device:
        return torch.device("cpu") if str(where[0]).startswith("cuda") else torch.device(*where)


def _on_cpu(allocate: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def allocate_on_cpu(*arguments: Any, pin_memory: bool = False, **options: Any) -> torch.Tensor:
        if str(options.get("device")).startswith("cuda"):
            options["device"] = "cpu"
        return allocate(*arguments, **options)

    return allocate_on_cpu


def skip_gpu_imports() -> None:
    """Call it before Megatron is imported, which spends a third of that time on an optional inference library."""
    if not torch.cuda.is_available():
        sys.modules["flashinfer"] = None  # type: ignore[assignment]


def adapt_megatron() -> None:
    """Call it after Megatron's modules are imported: each gets a `torch` whose CUDA is the CPU.

    The real torch is left alone, because changing its allocators breaks the meta device for other libraries.
    """
    if torch.cuda.is_available():
        return
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import token_dispatcher

    cuda = _Overlay(
        torch.cuda,
        current_device=lambda: "cpu",
        synchronize=_Inert,
        Stream=_Inert,
        Event=_Inert,
        current_stream=_Inert,
        stream=lambda _: contextlib.nullcontext(),
        is_current_stream_capturing=lambda: False,
        manual_seed=torch.manual_seed,
        get_rng_state=torch.get_rng_state,
    )
    allocators = {name: _on_cpu(getattr(torch, name)) for name in ALLOCATORS}
    overlay = _Overlay(torch, cuda=cuda, device=_DeviceType("device", (), {}), **allocators)
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and getattr(module, "torch", None) is torch:
            vars(module)["torch"] = overlay

    random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    # The original converts to numpy only while it moves a tensor off a GPU.
    token_dispatcher.maybe_move_tensor_to_cpu = lambda tensor, as_numpy=False, record_stream=False: (
        tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor
    )

    def type_name(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        """The optimizer and gradient clipping compare this name with CUDA's."""
        result = torch._C.TensorBase.type(tensor, *arguments, **options)
        asked_by_megatron = sys._getframe(1).f_globals.get("__name__", "").startswith("megatron.")
        return result.replace("torch.", "torch.cuda.") if asked_by_megatron and isinstance(result, str) else result

    torch.Tensor.type = type_name  # type: ignore[method-assign, assignment]
    # Tied embeddings are moved this way before two stages exchange them.
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor  # type: ignore[method-assign]
