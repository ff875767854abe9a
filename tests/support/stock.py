"""Megatron's own GPTModel, loader and saver, as other tools use them, on two ranks of the simulated GPU."""

import json
import os

import torch
import torch.distributed as dist

from tests.support import ranks

PADDED_VOCABULARY = 384


def load_and_save(model, checkpoint, out, layers, metadata):
    """Loads a Qwen3-MoE's checkpoint at TP 2 and EP 2, and saves it into `out`. Returns its logits for ids 0 to 15."""
    out.mkdir(parents=True)
    arguments = model, checkpoint, out, layers, metadata
    processes = [ranks.CONTEXT.Process(target=_rank, args=(rank, *arguments)) for rank in range(2)]
    ranks.start(processes, simulated_gpu=True)
    for process in processes:
        process.join(120)
        process.kill()
    assert [process.exitcode for process in processes] == [0, 0]
    return torch.load(checkpoint.with_name("logits.pt"))


def _rank(rank, model, checkpoint, out, layers, metadata):
    from megatron.core import dist_checkpointing, parallel_state

    os.environ.update(ranks.ENVIRONMENT)
    dist.init_process_group("gloo", init_method=f"file://{checkpoint.with_name('meeting')}", rank=rank, world_size=2)
    parallel_state.initialize_model_parallel(2, expert_model_parallel_size=2, expert_tensor_parallel_size=1)
    gpt = _build(json.loads((model / "config.json").read_text()), layers)

    wanted = gpt.sharded_state_dict()
    if layers == "local":  # Unlike Transformer Engine's, these name an MoE's norm as if it were a dense MLP's.
        for entry in wanted.values():
            entry.key = entry.key.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")
    missing, _ = gpt.load_state_dict(dist_checkpointing.load(wanted, checkpoint, strict="ignore_all"), strict=False)
    assert all(key.endswith("_extra_state") for key in missing), missing

    ids, future = torch.arange(16)[None], torch.ones(1, 1, 16, 16).triu(1).bool()
    with torch.no_grad():
        logits = gpt(ids, ids, future)[0]
    if rank == 0:
        torch.save(logits, checkpoint.with_name("logits.pt"))
    dist_checkpointing.save({"model": gpt.sharded_state_dict(metadata=metadata), "iteration": 7}, out)
    dist.barrier()
    os._exit(0)


def _build(sizes, layers):
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    from megatron_alive.actor.torch_layers.norms import RMSNorm

    experts, is_grouped = sizes["num_local_experts"], layers == "grouped"
    config = TransformerConfig(
        num_layers=sizes["num_hidden_layers"], hidden_size=sizes["hidden_size"], kv_channels=sizes["head_dim"],
        num_attention_heads=sizes["num_attention_heads"], num_query_groups=sizes["num_key_value_heads"],
        num_moe_experts=experts, moe_router_topk=sizes["num_experts_per_tok"], moe_grouped_gemm=is_grouped,
        moe_ffn_hidden_size=sizes["moe_intermediate_size"], moe_token_dispatcher_type="alltoall",
        normalization="RMSNorm", layernorm_epsilon=sizes["rms_norm_eps"], qk_layernorm=True, add_bias_linear=False,
        gated_linear_unit=True, activation_func=torch.nn.functional.silu, perform_initialization=False,
        tensor_model_parallel_size=2, expert_model_parallel_size=2, expert_tensor_parallel_size=1,
        sequence_parallel=True, hidden_dropout=0.0, attention_dropout=0.0,
    )  # fmt: skip
    model_parallel_cuda_manual_seed(0)
    if layers == "local":
        spec = gpt_layer_specs.get_gpt_layer_local_spec(experts, False, qk_layernorm=True, normalization="RMSNorm")
        modules, attention = spec.submodules, spec.submodules.self_attention.submodules
        # Megatron's wrapper of torch's norm refuses sequence parallelism.
        modules.input_layernorm = modules.pre_mlp_layernorm = attention.q_layernorm = attention.k_layernorm = RMSNorm
    else:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(experts, is_grouped, qk_layernorm=True)
        spec.submodules.self_attention.submodules.core_attention = DotProductAttention  # It needs no compiled kernel.
    theta = sizes["rope_parameters"]["rope_theta"]
    return GPTModel(
        config, spec, PADDED_VOCABULARY, 64, position_embedding_type="rope", rotary_base=theta, parallel_output=False
    ).eval()
