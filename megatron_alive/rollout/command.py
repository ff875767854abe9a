"""The command line and environment of a vLLM server."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from megatron_alive.base.errors import UserError
from megatron_alive.config.schema import Config, RolloutConfig
from megatron_alive.config.serving import PLAIN_CACHES, device_problems, has_whole_experts, speculation
from megatron_alive.models.architecture import Architecture, read_architecture
from megatron_alive.models.features import LATENT_NORM_EPSILON
from megatron_alive.process.agent import HOST, PORT, ProcessSpec
from megatron_alive.process.machine import precision_environment
from megatron_alive.process.placement import Sharing
from megatron_alive.rollout import cpu_kernels
from megatron_alive.rollout.api import what_is_served
from megatron_alive.rollout.vllm_plugin import (
    DELTA_NET_VARIABLE,
    FILE_ENGINE,
    FP8_VARIABLE,
    IPC_ENGINE,
    KERNELS_VARIABLE,
    LATENT_EPSILON_KEY,
    LATENT_VARIABLE,
    ROUTES_VARIABLE,
    SERVER_VARIABLE,
)

ENGINES = {"nccl": "nccl", "files": FILE_ENGINE, "ipc": IPC_ENGINE}
# vLLM's classes for the text alone, which take the table's names and leave the vision tower out.
TEXT_CLASSES = {"qwen3_5": "Qwen3_5ForCausalLM", "qwen3_5_moe": "Qwen3_5MoeForCausalLM"}
FP8_METHOD = "fp8_per_block"
# What FP8 leaves alone, beside the embeddings, the head and the norms: each family's router, the shared expert's gate,
# and a delta net's gates and convolution. They are small, and an error in one changes which way a token goes.
UNQUANTISED = r"re:.*\.(gate|router|router\.layer|shared_expert_gate|in_proj_(a|b|ba)|conv1d)$"
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}


def server_spec(config: Config, sharing: Sharing, model: Path, context: int, loads_weights: bool) -> ProcessSpec:
    """Returns how to start a server. Unless it `loads_weights`, it has random ones until the first weight sync."""
    rollout, architecture = config.rollout, read_architecture(model)
    if problems := list(device_problems(config, sharing.on_gpu)):
        raise UserError(*problems)
    options: dict[str, object] = {
        "host": HOST,
        "port": PORT,
        "dtype": config.model.dtype,
        "max-model-len": context,
        "tensor-parallel-size": rollout.tensor,
        "load-format": "auto" if loads_weights else "dummy",
        "generation-config": "vllm",  # or the model's generation_config.json would set top-k and top-p
        "logprobs-mode": "processed_logprobs",  # or they would ignore the temperature
        "weight-transfer-config": json.dumps({"backend": ENGINES[sharing.transport]}),
        "middleware": "megatron_alive.rollout.vllm_plugin.guard.Guard",
    }
    if overrides := _config_overrides(architecture, loads_weights, config.model.float32_head):
        options["hf-overrides"] = json.dumps(overrides)
    flags = ["enable-prefix-caching", "enable-prompt-tokens-details", "enable-scale-out", "disable-uvicorn-access-log"]
    # A server's workers share a machine, so nothing but its HTTP port needs the network.
    environment = QUIET | {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    environment |= {SERVER_VARIABLE: "1", "VLLM_SERVER_DEV_MODE": "1"}
    if architecture.features.latent:
        environment[LATENT_VARIABLE] = "1"
    if architecture.features.delta_net:
        environment[DELTA_NET_VARIABLE] = "1"
        options["mamba-ssm-cache-dtype"] = "float32"  # or the state may be rounded to the model's dtype at every token
        # vLLM does not start unless its cache has a state for each of these, and its default is up to 1,024.
        options["max-num-seqs"] = rollout.max_requests
    if config.actor.replays_sampler_routes(architecture.experts):
        flags.append("enable-return-routed-experts")
        environment[ROUTES_VARIABLE] = "1"
    if rollout.quantization == "fp8":
        options["quantization"] = FP8_METHOD
        options["quantization-config"] = json.dumps({"ignore": [UNQUANTISED]})
        environment[FP8_VARIABLE] = "1"
        environment["VLLM_RELOAD_MODE"] = "layerwise"  # The check of the weights watches this way of quantising.
    if rollout.speculative_tokens:
        options["speculative-config"] = json.dumps(speculation(rollout))
    if has_whole_experts(rollout.tensor, architecture, rollout):
        flags.append("enable-expert-parallel")
    if sharing.on_gpu:
        options["gpu-memory-utilization"] = sharing.server_memory
        environment |= precision_environment(config.model.dtype)
        if sharing.colocated:  # A CPU refuses this flag, but has the routes without it.
            flags.append("enable-sleep-mode")
    else:
        options["block-size"] = 32
        flags.append("enforce-eager")
        if sharing.colocated:
            options["worker-cls"] = "megatron_alive.rollout.vllm_plugin.cpu_worker.SleepingCpuWorker"
        environment |= {"VLLM_CPU_KVCACHE_SPACE": str(rollout.cpu_cache_gb), "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        environment["TORCHDYNAMO_DISABLE"] = "1"  # or the first request waits for a compiler
        if rollout.tensor == 1:
            options["distributed-executor-backend"] = "uni"
            environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # or the CPU platform adds a worker process anyway
        if not cpu_kernels.has_own_kernels():
            environment[KERNELS_VARIABLE] = str(cpu_kernels.ensure_library())
    command = [server_python(rollout), "-m", "megatron_alive.rollout.vllm_plugin.serve", "serve", str(model)]
    for name, value in options.items():
        command += [f"--{name}", str(value)]
    command += [f"--{flag}" for flag in flags]
    return ProcessSpec([*command, *rollout.arguments], environment)


def check_given_servers(config: Config, urls: Sequence[str]) -> None:
    """Raises unless a run knows how its running servers quantise, since its loss and its scores' records go by that."""
    for url in urls:
        settings = what_is_served([url]).settings
        weights, cache = settings.get("quantization"), settings.get("cache_dtype", "auto")
        own = "fp8" if weights == FP8_METHOD else "none"
        if own != config.rollout.quantization:
            raise UserError(f"The server at {url} has rollout.quantization={own}. Give the run the same setting.")
        if (weights or cache not in PLAIN_CACHES) and not config.always_weighs_importance:
            raise UserError(
                f"The server at {url} quantises its weights or its KV cache, so it does not sample from the trainer's "
                "model. Set objective.importance_weights=true to correct for that."
            )


def server_python(rollout: RolloutConfig) -> str:
    return rollout.python or os.environ.get("ALIVE_VLLM_PYTHON") or sys.executable


def _config_overrides(architecture: Architecture, loads_weights: bool, float32_head: bool) -> dict[str, object]:
    """Returns what vLLM must be told, beyond config.json, to compute what the trainer does."""
    overrides: dict[str, object] = {"head_dtype": "float32"} if float32_head else {}
    if not loads_weights:  # Only the weights would tell vLLM that a model which claims to be tied has its own head.
        overrides["tie_word_embeddings"] = architecture.tied
    if text_class := TEXT_CLASSES.get(architecture.model_type.removesuffix("_text")):
        overrides["architectures"] = [text_class]
    if architecture.family.is_multimodal:  # The text class looks only here, and transformers also outside.
        overrides["text_config"] = {"tie_word_embeddings": architecture.tied}
    if architecture.features.sigmoid_router:  # transformers takes these for granted, and does not write them.
        overrides |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    if architecture.features.latent:  # Our plugin reads it. In the config it also keys vLLM's cache of compiled graphs.
        overrides[LATENT_EPSILON_KEY] = LATENT_NORM_EPSILON
    return overrides
