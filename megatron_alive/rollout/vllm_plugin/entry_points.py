"""What vLLM loads through its plugin entry points. It does nothing in a server that this project did not start."""

import os

from megatron_alive.base.imports import resume_collections
from megatron_alive.rollout.vllm_plugin import (
    DELTA_NET_VARIABLE,
    FILE_ENGINE,
    FP8_VARIABLE,
    IPC_ENGINE,
    KERNELS_VARIABLE,
    LATENT_VARIABLE,
    ROUTES_VARIABLE,
    SERVER_VARIABLE,
    patches,
)


def platform() -> str | None:
    """Returns our CPU platform's name if the server needs the kernels that we compiled."""
    return "megatron_alive.rollout.vllm_plugin.cpu.CompiledCpuPlatform" if os.environ.get(KERNELS_VARIABLE) else None


def register() -> None:
    """Adds our weight transfer engines, and applies the patches that `patches.py` lists."""
    if not os.environ.get(SERVER_VARIABLE):
        return
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory
    from vllm.platforms import current_platform

    from megatron_alive.rollout.vllm_plugin import starting

    for name, kind in ((FILE_ENGINE, "FileEngine"), (IPC_ENGINE, "IpcEngine")):
        WeightTransferEngineFactory.register_engine(name, "megatron_alive.rollout.vllm_plugin.engines", kind)
    patches.report_logprobs_before_top_p()
    patches.let_workers_check_their_weights()
    patches.share_prefixes_to_the_token()
    starting.copy_tokenizers_on_demand()
    if os.environ.get(DELTA_NET_VARIABLE):
        patches.skip_the_vision_tower()
    if os.environ.get(LATENT_VARIABLE):
        patches.give_latent_norms_their_epsilon()
    if current_platform.is_cpu():
        from megatron_alive.rollout.vllm_plugin import cpu, cpu_experts

        cpu.repack_experts_after_updates()
        cpu.rotate_flat_heads()
        starting.repeat_dummy_rows()
        starting.zero_the_cache_on_demand()
        cpu_experts.skip_other_workers_experts()
        if os.environ.get(FP8_VARIABLE):
            from megatron_alive.rollout.vllm_plugin.cpu_fp8 import replace_fp8_kernels

            replace_fp8_kernels()
        if os.environ.get(DELTA_NET_VARIABLE):
            from megatron_alive.rollout.vllm_plugin.cpu_delta_net import replace_kernel

            replace_kernel()
        if os.environ.get(ROUTES_VARIABLE):
            from megatron_alive.rollout.vllm_plugin.cpu_worker import return_routes

            return_routes()
        if platform():
            cpu.multiply_few_rows_faster()
    resume_collections()  # vLLM collects several times while it loads a model, and would visit all its imports.
