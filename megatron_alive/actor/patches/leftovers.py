"""Drops the tensors that Megatron and Transformer Engine keep on the GPU from one pass to the next.

A pass makes each of them again before it reads it. Until then they take memory from colocated servers.
"""

from importlib import import_module
from typing import Any

from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_layer import MoELayer

from megatron_alive.actor.kernels import Kernels

OF_DISPATCHER = "routing_map", "reversed_local_input_permutation_mapping", "num_global_tokens_per_local_expert"
OF_DEEP_EP = "token_probs", "token_indices", "dispatched_routing_map", "reversed_mapping_for_combine"


def drop_leftovers(gpt: Any, kernels: Kernels) -> None:
    gpt.set_input_tensor(None)  # what the stage before this one sent last
    parallel_state.get_global_memory_buffer().buffer.clear()  # into which sequence parallelism gathers
    for layer in gpt.decoder.layers:
        if isinstance(layer.mlp, MoELayer):
            layer.mlp.router.router_replay.leave_row()
            dispatcher: Any = layer.mlp.token_dispatcher
            if kernels.deep_ep:
                vars(dispatcher._comm_manager).update(dict.fromkeys(OF_DEEP_EP))
            else:
                vars(dispatcher).update(dict.fromkeys(OF_DISPATCHER))
    if kernels.transformer_engine:
        import_module("transformer_engine.pytorch.module.base")._dummy_wgrads.clear()  # one for each shape of weight
        import_module("transformer_engine.pytorch.cpp_extensions.gemm").get_cublas_workspace.cache_clear()
