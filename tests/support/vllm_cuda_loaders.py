"""Imported by a worker on a CPU. It then builds and loads Qwen3.5 as on CUDA, and computes nothing.

The model is vLLM's class for CUDA, and its experts are padded and shuffled for the kernel in $TEST_MOE_BACKEND.
"""

import os

import torch
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as experts
from vllm.model_executor.layers.fused_moe.oracle import unquantized as oracle
from vllm.models import qwen3_5
from vllm.models.qwen3_5.nvidia import model as cuda

from megatron_alive.rollout.vllm_plugin.patches import skip_the_vision_tower

BACKEND = oracle.UnquantizedMoeBackend[os.environ["TEST_MOE_BACKEND"]]


def for_the_backend(function):
    return lambda _backend, *arguments, **options: function(BACKEND, *arguments, **options)


def forward(model, input_ids, positions, **_):
    return torch.zeros(positions.shape[-1], model.config.hidden_size, dtype=model.model_config.dtype)


for name in ("convert_to_unquantized_kernel_format", "unquantized_round_up_hidden_size_and_intermediate_size"):
    setattr(experts, name, for_the_backend(getattr(oracle, name)))
for name in ("Qwen3_5ForCausalLMBase", "Qwen3_5MoeForCausalLM"):
    setattr(qwen3_5, name, getattr(cuda, name))
cuda.Qwen3_5ForCausalLMBase.forward = forward
skip_the_vision_tower()  # The plugin has found the CPU's class.


class Described:
    def describe_model(self):
        model = self.get_model()
        return [type(model).__module__, model.model.layers[0].mlp.experts.moe_config.intermediate_size_per_partition]

    def list_quantised(self):
        tensors = self.get_model().named_parameters()
        return sorted({name.split(".")[-2] for name, tensor in tensors if tensor.dtype == torch.float8_e4m3fn})
