"""vLLM's own `serve` on a machine of eight H100s, up to where it would start its engine.

It reads a list of arguments from each line of its input, and writes a line about the config that vLLM made of them.
Only NVML's answers, the compiled kernels and the compiled allocator are replaced.
"""

import json
import sys
from contextlib import redirect_stdout
from types import ModuleType, SimpleNamespace

NVML = {
    "nvmlInit": None,
    "nvmlShutdown": None,
    "nvmlDeviceGetCount": 8,
    "nvmlDeviceGetHandleByIndex": 0,
    "nvmlDeviceGetName": "NVIDIA H100 80GB HBM3",
    "nvmlDeviceGetCudaComputeCapability": (9, 0),
    "nvmlDeviceGetMemoryInfo": SimpleNamespace(total=80 * 2**30),
}


def give_vllm_gpus():
    import torch

    torch.cuda._device_count_nvml = lambda: NVML["nvmlDeviceGetCount"]
    for name in ("_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"):
        sys.modules[f"vllm.{name}"] = ModuleType("kernels")
    allocator = sys.modules["vllm.cumem_allocator"] = ModuleType("allocator")  # It links to the driver's library.
    allocator.init_module = allocator.python_create_and_map = allocator.python_unmap_and_release = None
    for feature in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8"):
        setattr(torch.ops._C, f"cutlass_{feature}", lambda _capability: True)
    from vllm.third_party import pynvml

    for name, answer in NVML.items():
        setattr(pynvml, name, lambda *_, answer=answer: answer)


def configure(arguments):
    from vllm import platforms
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli import serve
    from vllm.usage.usage_lib import UsageContext

    from megatron_alive.rollout.vllm_plugin.serve import main

    found = {}

    async def run_server(parsed):
        config = AsyncEngineArgs.from_cli_args(parsed).create_engine_config(UsageContext.OPENAI_API_SERVER)
        states = [config.cache_config.mamba_ssm_cache_dtype, config.scheduler_config.max_num_seqs]
        guesses = config.speculative_config
        found["class"] = config.model_config.architecture
        found.update(
            quantisation=config.model_config.quantization,
            rounds=bool(config.model_config.quantization_config) or config.cache_config.cache_dtype != "auto",
            guesses=guesses and [guesses.method, guesses.num_speculative_tokens, guesses.rejection_sample_method],
            spreads=config.parallel_config.enable_expert_parallel,
            states=states if config.model_config.is_hybrid else None,
            platform=platforms.current_platform.device_type,
            dtype=str(config.model_config.dtype),
            head=str(config.model_config.head_dtype),
            routes=config.aux_output_config.enabled,
            context=config.model_config.max_model_len,
            eager=config.model_config.enforce_eager,
            tensor=config.parallel_config.tensor_parallel_size,
            memory=config.cache_config.gpu_memory_utilization,
            sleeps=config.model_config.enable_sleep_mode,
            prefix_caching=config.cache_config.enable_prefix_caching,
            engine=WeightTransferEngineFactory._registry[config.weight_transfer_config.backend]().__name__,
        )

    serve.run_server = run_server
    sys.argv[1:] = arguments
    main()
    return found


if __name__ == "__main__":
    output = sys.stdout
    with redirect_stdout(sys.stderr):
        give_vllm_gpus()
        for line in sys.stdin:
            print(json.dumps(configure(json.loads(line))), file=output)
