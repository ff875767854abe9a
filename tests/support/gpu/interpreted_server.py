"""vLLM's own `serve` on a CPU with the GPU's model runner, speculator and samplers. Triton interprets their kernels.

It takes the arguments of a Python interpreter, and so can stand in `rollout.python`.
"""

import os
import runpy
import sys


def use_the_gpus_runner():
    # Without visible devices, vLLM does not ask Triton for a driver.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    from vllm.platforms import current_platform

    platform = type(current_platform)
    update_config = platform.check_and_update_config

    def update_and_schedule_ahead(config):
        update_config(config)
        config.scheduler_config.async_scheduling = True  # as on a GPU

    platform.check_and_update_config = staticmethod(update_and_schedule_ahead)
    platform.uses_standalone_cpu_model_runner = classmethod(lambda _: False)
    from vllm.v1.sample.ops import topk_topp_sampler

    topk_topp_sampler.HAS_TRITON = False  # The interpreter fails in that kernel, so vLLM's torch form of it runs.


if __name__ == "__main__":
    use_the_gpus_runner()
    _, _, module, *sys.argv[1:] = sys.argv
    runpy.run_module(module, run_name="__main__")
