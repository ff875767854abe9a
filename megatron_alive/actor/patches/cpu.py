"""Lets the unedited Megatron-Core run where there is no GPU, by giving it a `torch` whose CUDA is another device."""

import contextlib
import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import torch

from megatron_alive.base.cpu_products import use_faster_products

ALLOCATORS = ("zeros", "ones", "empty", "tensor", "full", "arange")


class Overlay(ModuleType):
    """A module with some names replaced."""

    def __init__(self, module: ModuleType, **replaced: Any) -> None:
        super().__init__(module.__name__)
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class Inert:
    """A CUDA stream or event: on a CPU all work is in order already."""

    cuda_stream = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, name: str) -> type["Inert"]:
        return Inert


def _is_cuda(device: object) -> bool:
    return str(device).startswith("cuda")


def torch_without_cuda(device: str, **cuda_names: Any) -> Overlay:
    """Returns a `torch` that puts on `device` what is asked for on a GPU. `cuda_names` replace more of its `cuda`."""

    class DeviceType(type):
        """Makes a stand-in for `torch.device`, which cannot be subclassed."""

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, torch.device)

        def __call__(cls, *where: Any) -> torch.device:
            return torch.device(device) if _is_cuda(where[0]) else torch.device(*where)

    def redirected(allocate: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def allocate_elsewhere(*arguments: Any, pin_memory: bool = False, **options: Any) -> torch.Tensor:
            if _is_cuda(options.get("device")):
                options["device"] = device
            return allocate(*arguments, **options)

        return allocate_elsewhere

    cuda = {
        **dict.fromkeys(("synchronize", "set_device", "Stream", "Event", "current_stream", "default_stream"), Inert),
        "current_device": lambda: device,
        "stream": lambda _: contextlib.nullcontext(),
        "is_current_stream_capturing": lambda: False,
        "manual_seed": torch.manual_seed,
        "get_rng_state": torch.get_rng_state,
    }
    allocators = {name: redirected(getattr(torch, name)) for name in ALLOCATORS}
    return Overlay(
        torch, cuda=Overlay(torch.cuda, **cuda | cuda_names), device=DeviceType("device", (), {}), **allocators
    )


def give_torch(overlay: Overlay, *prefixes: str) -> None:
    """Replaces `torch` by the overlay in the modules that are imported by now and whose names have these prefixes.

    The real torch is left alone, because changing its allocators breaks the meta device for other libraries.
    """
    for name, module in list(sys.modules.items()):
        if name.startswith(prefixes) and module is not None and vars(module).get("torch") is torch:
            vars(module)["torch"] = overlay


def _calling_module() -> str:
    """Returns the name of the module that called the function that calls this one."""
    return sys._getframe(2).f_globals.get("__name__", "")


def claim_cuda(is_on_gpu: Callable[[torch.Tensor], bool], *prefixes: str) -> None:
    """Makes `is_cuda` true of those tensors for modules with these names, which then take their GPU branches."""

    def is_cuda(tensor: torch.Tensor) -> bool:
        return _calling_module().startswith(prefixes) and is_on_gpu(tensor)

    torch.Tensor.is_cuda = property(is_cuda)  # type: ignore[assignment]


def skip_gpu_imports() -> None:
    """Hides the GPU's libraries where there is none. Call it before Megatron is imported.

    FlashInfer and FLA are slow to import, and Megatron would take the others' Adam, which needs a GPU.
    """
    if not torch.cuda.is_available():
        for name in ("flashinfer", "fla", "transformer_engine", "apex"):
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]


@cache  # A kernel is registered once.
def add_float32_product() -> None:
    """Gives the CPU the `out_dtype` of `torch.mm` and `torch.addmm`, which torch has only for GPUs."""

    def product(first: torch.Tensor, second: torch.Tensor, out_dtype: torch.dtype) -> torch.Tensor:
        return first.to(out_dtype) @ second.to(out_dtype)

    def add_product(
        total: torch.Tensor, first: torch.Tensor, second: torch.Tensor, _dtype: torch.dtype, *, out: torch.Tensor
    ) -> torch.Tensor:
        """Rounds the product before adding it, since one in float32 would take a CPU several times as long."""
        return torch.add(total, first @ second, out=out)

    torch.library.register_kernel("aten::mm.dtype", "cpu", product)
    torch.library.register_kernel("aten::addmm.dtype_out", "cpu", add_product)


def adapt_megatron(overlay: Overlay) -> None:
    """Gives Megatron the overlay, and patches what else assumes CUDA. Call it after its modules are imported."""
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import token_dispatcher

    add_float32_product()
    use_faster_products()
    give_torch(overlay, "megatron.")
    random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)

    def maybe_move_tensor_to_cpu(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
        """Converts to numpy if asked. The original does that only while it moves a tensor off a GPU."""
        return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor

    token_dispatcher.maybe_move_tensor_to_cpu = maybe_move_tensor_to_cpu

    def type_name(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        """Gives Megatron CUDA's name for the type, which its optimizer and gradient clipping insist on."""
        result = torch._C.TensorBase.type(tensor, *arguments, **options)
        if isinstance(result, str) and _calling_module().startswith("megatron."):
            return "torch.cuda." + result.split(".")[-1]
        return result

    torch.Tensor.type = type_name  # type: ignore[method-assign, assignment]
    # Tied embeddings are moved this way before two stages exchange them.
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor  # type: ignore[method-assign]
