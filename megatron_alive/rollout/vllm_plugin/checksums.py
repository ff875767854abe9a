"""A worker's part in the check of its weights, which `rollout/weight_check.py` explains."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor

# torch widens what it sums, so a tensor is summed in pieces whose copies take 32 MB, and whose sums fit 32 bits.
PIECE = 2**22


def checksum(tensor: Tensor) -> int | None:
    """Returns the sum of the bytes of the values in bfloat16, or None if any is NaN.

    That is exact, and adds up over shards. Another order, zeros for padding or a copy in float32 do not change it.
    """
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    has_nan = torch.zeros((), dtype=torch.bool, device=tensor.device)
    for piece in tensor.detach().flatten().split(PIECE):
        values = piece.bfloat16().contiguous()
        total += values.view(torch.uint8).sum(dtype=torch.int32)
        if len(values):  # The largest value is NaN if any is, and is found in a fraction of `isnan`'s time.
            has_nan |= values.amax().isnan()
    return None if has_nan else int(total)


@dataclass(frozen=True)
class Quantised:
    """What a layer was quantised from, and to."""

    checksums: dict[str, int | None]  # of its parameters before
    byte_sums: dict[str, int]  # of its parameters afterwards, the scales among them, in the kernel's own format


def erase_weights(wrapper: Any) -> None:
    """Fills the parameters with NaN, as deep sleep may, and from now on notes which of them each tensor goes to."""
    _end_an_abandoned_update(wrapper.worker)
    model = wrapper.worker.get_model()
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data.fill_(math.nan)
    if not hasattr(model, "alive_targets"):
        _note_targets(model)
        for layer in _quantising_layers(model).values():
            _note_quantising(model, layer.quant_method)
    model.alive_targets, model.alive_quantised = {}, {}


def report_weights(wrapper: Any) -> dict[str, Any]:
    """Returns the checksum of each parameter, and the parameters that each tensor went to since `erase_weights`."""
    model, config = wrapper.worker.get_model(), wrapper.worker.vllm_config
    targets, model.alive_targets = model.alive_targets, None
    tensors = model.state_dict(keep_vars=True)
    # A parameter may have several names, as a tied head has.
    first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
    aliases = {name: first_names[id(tensor)] for name, tensor in tensors.items()}
    # DeepSeek's loader reports another worker's expert as loaded, under a name that no parameter has.
    targets = {source: [aliases[name] for name in names if name in aliases] for source, names in targets.items()}
    summed = {aliases[name] for name, _ in model.named_parameters()}.union(*targets.values())
    checksums = {name: checksum(tensor) for name, tensor in tensors.items() if name in summed}
    layers = _quantising_layers(model)
    for prefix, layer in layers.items():
        checksums |= _checksums_before_quantising(prefix, layer, model.alive_quantised.get(layer))
    return {"checksums": checksums, "targets": targets, "is_comparable": _is_comparable(config, bool(layers))}


def _end_an_abandoned_update(worker: Any) -> None:
    """A trainer that died may have left half a layer waiting, which would count towards the next update's.

    That update must not fail to start, either: after an error, vLLM reads a second worker's replies one call late.
    """
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.reload import finalize_layerwise_processing

    with set_current_vllm_config(worker.vllm_config):
        finalize_layerwise_processing(worker.get_model(), worker.vllm_config.model_config)
        if worker._weight_update_active:
            worker._end_weight_update(refresh=False)


def _note_targets(model: Any) -> None:
    load_weights = model.load_weights

    @wraps(load_weights)
    def load_and_note(tensors: Iterable[tuple[str, Tensor]]) -> Any:
        if model.alive_targets is None:
            return load_weights(tensors)
        loaded = set()
        for name, tensor in tensors:
            model.alive_targets[name] = load_weights([(name, tensor)])
            loaded |= model.alive_targets[name]
        return loaded

    model.load_weights = load_and_note


def _quantising_layers(model: Any) -> dict[str, Any]:
    """Returns the layers that vLLM loads unquantised, and quantises once they are complete."""
    methods = {name: getattr(layer, "quant_method", None) for name, layer in model.named_modules()}
    return {name: model.get_submodule(name) for name, own in methods.items() if getattr(own, "uses_meta_device", False)}


def _note_quantising(model: Any, method: Any) -> None:
    quantise = method.process_weights_after_loading

    @wraps(quantise)
    def quantise_and_note(layer: Any) -> None:
        if model.alive_targets is None:
            quantise(layer)
            return
        before = {name: checksum(tensor) for name, tensor in layer.named_parameters(recurse=False)}
        quantise(layer)
        model.alive_quantised[layer] = Quantised(before, _byte_sums(layer))

    method.process_weights_after_loading = quantise_and_note


def _checksums_before_quantising(prefix: str, layer: Any, noted: Quantised | None) -> dict[str, int | None]:
    """Those count only if the layer now holds what was made of them."""
    if noted is None:
        return {f"{prefix}.{name}": None for name, _ in layer.named_parameters(recurse=False)}
    is_held = noted.byte_sums == _byte_sums(layer)
    return {f"{prefix}.{name}": total if is_held else None for name, total in noted.checksums.items()}


def _byte_sums(layer: Any) -> dict[str, int]:
    return {
        name: int(sum(piece.contiguous().view(torch.uint8).sum() for piece in tensor.detach().flatten().split(PIECE)))
        for name, tensor in layer.named_parameters(recurse=False)
    }


def _is_comparable(config: Any, notes_quantising: bool) -> bool:
    """Tells whether the workers that answer have seen the values that were sent, and every expert equally often."""
    model, parallel = config.model_config, config.parallel_config
    keeps_values = (notes_quantising or not model.quantization) and model.dtype in (torch.bfloat16, torch.float32)
    return keeps_values and parallel.data_parallel_size == 1 and not parallel.enable_eplb
