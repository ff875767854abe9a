"""What the servers are asked for, by `rollout`'s settings or by vLLM's own options, and which of it a run may have."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from megatron_alive.config.schema import Config, RolloutConfig
from megatron_alive.models.architecture import Architecture

FP8_BLOCK = 128  # the rows, and the columns, that share a scale
# vLLM's other ways to check a guess accept some that the model would not have sampled. The gap would not show it.
EXACT_CHECKS = ("standard", "block")
NGRAM_METHODS = ("ngram", "ngram_gpu", "[ngram]")
PLAIN_CACHES = ("auto", "bfloat16", "float16")
SHORT_OPTIONS = {"-sc": "--speculative-config", "-q": "--quantization", "-ep": "--enable-expert-parallel"}
SPECULATION_OPTIONS = {"--spec-method": "method", "--spec-model": "model", "--spec-tokens": "num_speculative_tokens"}


def speculation(rollout: RolloutConfig) -> dict[str, Any]:
    """Returns vLLM's speculative config: what `rollout.speculative_tokens` says, and over it `rollout.arguments`."""
    found: dict[str, Any] = {}
    if rollout.speculative_tokens:
        found = {"method": "ngram", "num_speculative_tokens": rollout.speculative_tokens}
    return found | dict(_speculation_in(rollout.arguments))


def has_whole_experts(tensor: int, architecture: Architecture, rollout: RolloutConfig) -> bool:
    """Tells whether servers of this size spread the experts over their GPUs, and do not slice each."""
    if any(_values(rollout.arguments, "--enable-expert-parallel")):
        return True
    if rollout.expert_parallel is not None:
        return rollout.expert_parallel
    cuts_blocks = architecture.experts > 0 and architecture.mlp_size % (FP8_BLOCK * tensor) > 0
    return rollout.quantization == "fp8" and tensor > 1 and cuts_blocks


def quantising_options(arguments: Sequence[str]) -> list[str]:
    """Returns those of vLLM's options among the arguments that quantise the weights or the KV cache."""
    found = ["--quantization"] if _quantises_weights(arguments) else []
    if any(value not in PLAIN_CACHES for _, value in _values(arguments, "--kv-cache-dtype")):
        found.append("--kv-cache-dtype")
    return found


def argument_problems(rollout: RolloutConfig) -> Iterator[str]:
    """Yields what no server may be asked for. No message repeats a value, which could be a secret."""
    if "--config" in rollout.arguments:
        yield "rollout.arguments has --config, but a file's options are neither checked nor stored. List them instead."
    if rollout.quantization != "none" and _quantises_weights(rollout.arguments):
        yield "rollout.arguments has --quantization, and rollout.quantization is set too. Keep the setting."
    own = list(_speculation_in(rollout.arguments))
    if any(key == "rejection_sample_method" and value not in EXACT_CHECKS for key, value in own):
        yield (
            "rollout.arguments asks for lossy speculative decoding, whose samples are not the model's. "
            f"Its rejection_sample_method must be {' or '.join(EXACT_CHECKS)}."
        )
    methods = [value for key, value in own if key in ("method", "model")]
    if own and (not methods or any(method not in NGRAM_METHODS for method in methods)):
        yield (
            "rollout.arguments asks for speculative decoding, but not by the method ngram. A weight sync neither "
            "sends nor keeps a draft model's weights. Use rollout.speculative_tokens."
        )
    counts = [str(value) for key, value in own if key == "num_speculative_tokens"]
    if own and not (counts and all(re.fullmatch(r"[1-9][0-9]{0,8}", count) for count in counts)):
        yield "rollout.arguments asks for speculative decoding, which needs a whole num_speculative_tokens above 0."
    if own and rollout.speculative_tokens:
        yield "rollout.arguments asks for speculative decoding, and rollout.speculative_tokens is set too. Keep one."


def uncorrected_problems(config: Config) -> Iterator[str]:
    """Checks that a run does not train on a quantised server's samples as if they were its own."""
    options = quantising_options(config.rollout.arguments)
    if options and config.generates and not config.always_weighs_importance:
        yield (
            f"rollout.arguments has {' and '.join(options)}, so the servers would not sample from the trainer's model. "
            "Set objective.importance_weights=true to correct for that. For FP8 weights, use rollout.quantization=fp8."
        )


def feature_problems(tensor: int, architecture: Architecture, rollout: RolloutConfig) -> Iterator[str]:
    """Yields the reasons why servers of this size cannot quantise, speculate or spread experts for the model."""
    is_spread = has_whole_experts(tensor, architecture, rollout)
    if is_spread and not architecture.experts:
        yield "rollout.expert_parallel is set, but the model is dense: it has no experts to spread."
    if is_spread and architecture.experts % tensor:
        yield f"rollout.tensor is {tensor}, which does not divide the {architecture.experts} experts that it spreads."
    if speculation(rollout) and architecture.features.delta_net:
        yield (
            "Speculative decoding is not supported for a model with delta nets. "
            "Set rollout.speculative_tokens=0, and ask for none in rollout.arguments."
        )
    if rollout.quantization == "fp8":
        yield from _fp8_problems(tensor, architecture, is_spread)


def device_problems(config: Config, on_gpu: bool) -> Iterator[str]:
    if on_gpu and config.rollout.quantization == "fp8" and config.model.dtype != "bfloat16":
        yield f"rollout.quantization is fp8, which on a GPU needs model.dtype=bfloat16, and not {config.model.dtype}."
    if not on_gpu and speculation(config.rollout):
        yield "vLLM speculates only on a GPU, and this machine has none. Set rollout.speculative_tokens=0."


def _fp8_problems(tensor: int, architecture: Architecture, is_spread: bool) -> Iterator[str]:
    """A GPU quantises a product's inputs in whole blocks.

    vLLM would pad the experts. It then takes no layer for complete, and holds a whole sync in bfloat16 until its end.
    """
    features = architecture.features
    if features.moe_biases:
        yield "rollout.quantization is fp8, but vLLM's weight sync would leave gpt-oss's quantised experts stale."
        return
    latent, net = features.latent, features.delta_net
    whole = {"hidden size": architecture.hidden_size}
    split = {
        "attention's width": architecture.heads * (latent.value_size if latent else architecture.head_size),
        "MLP width": architecture.dense_size,
        "shared expert's width": features.shared_size,
        "delta nets' width": net.value_width if net else 0,
    }
    if latent:
        whole |= {"queries' latent width": latent.query_rank or 0, "keys' latent width": latent.key_value_rank}
    if architecture.experts:
        (whole if is_spread else split)["experts' width"] = architecture.mlp_size
    start = f"rollout.quantization is fp8, which works in blocks of {FP8_BLOCK}"
    if ragged := [f"{name} is {width}" for name, width in (whole | split).items() if width % FP8_BLOCK]:
        yield f"{start}, but the model's {ragged[0]}."
    elif ragged := [name for name, width in split.items() if width % (FP8_BLOCK * tensor)]:
        other = ", or set rollout.expert_parallel=true" if ragged == ["experts' width"] else ""
        yield (
            f"{start}, but rollout.tensor={tensor} cuts the {ragged[0]} of {split[ragged[0]]} within one. "
            f"Lower it{other}."
        )


def _quantises_weights(arguments: Sequence[str]) -> bool:
    return any(_values(arguments, "--quantization-config"))  # `--quantization` is a beginning of it.


def _speculation_in(arguments: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Yields every key of the speculative config that the arguments give, with its value. A key may come twice."""
    for key, text in _values(arguments, "--speculative-config"):
        try:
            value = json.loads(text)
        except ValueError:
            value = text
        given = {key: value} if key or not isinstance(value, dict) else value
        yield from ((name.replace("-", "_"), inner) for name, inner in given.items())
    for option, key in SPECULATION_OPTIONS.items():
        yield from ((key, text) for _, text in _values(arguments, option))


def _values(arguments: Sequence[str], option: str) -> Iterator[tuple[str, str]]:
    """Yields each value that an option is given, after the dotted key that it is for, which is mostly empty.

    vLLM also takes underscores for dashes, any beginning of a name, and `-qfp8` for `-q fp8`.
    """
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        flag, has_value, value = argument.partition("=")
        name, _, key = flag.partition(".")
        if len(name) > 1:
            name = next((long for short, long in SHORT_OPTIONS.items() if short.startswith(name)), name)
        name = "--quantization" if name.startswith("-q") else name.replace("_", "-")
        if len(name) > len("--") and option.startswith(name):
            yield key, value if has_value else following
