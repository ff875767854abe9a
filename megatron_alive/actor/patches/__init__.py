"""Every place where the actor changes Megatron-Core, Transformer Engine or torch, or relies on their private names.

pyproject.toml pins or caps those libraries for the sake of this list. The parity tests execute all of it.

On every device:

- `dispatcher`: `permute`, `unpermute` and `sort_chunks_by_idxs` sum in float32, in a fixed order.
- `layers`: a router's `router_replay` records and replays experts, its `gating` keeps float32 logits, and its bias
  stays fixed. MLPs get our SwiGLU, and hooks apply Granite's scales. Attention's output gate and the clamped
  activation of Transformer Engine's experts are our fused functions, and one product adds those experts' biases.
- `latent_attention`: MLA takes a row's positions, and keeps its down projections whole on each TP rank.
- `ddp`: its hooks accept weights that add to their own `main_grad`, and wait for the output layer's weights.
- `adam`: gradients are clipped in place, and Adam's state exists before the first step.
- `leftovers`: the caches of the dispatcher, the pipeline and Transformer Engine are dropped before the servers' turn.

Only without a GPU:

- `cpu`: Megatron gets a `torch` whose CUDA is the CPU, and `torch.mm` gets an `out_dtype`.
  flash-linear-attention is hidden from it. On AMD's AVX-512, `base/cpu_products.py` gives float32 products to oneDNN.

Outside this folder:

- `model.py` sets `moe_router_pre_softmax` after Megatron has checked its config, and `trainer.py` sets
  `moe_grad_scale_func` and `recompute_num_layers` between passes.
- `optimizer.py` reads each rank's range of a parameter from the distributed optimizer's private maps.
- `libraries.py` hides from Megatron a Transformer Engine that does not load.
- `adapters.py` swaps merged weights into a module's `_parameters`.
- `attention/parts.py` calls the private operators behind torch's FlashAttention.
- `delta_net/module.py` cuts its weights into a checkpoint's keys with Megatron's `_split_tensor_factory`.
- `colocation/offloading.py` resizes the storage under Megatron's buffers.
- `checkpoint/distributed.py` writes torch's `_StorageInfo`, and `plan/tracing/` runs the libraries without values.

`rollout/vllm_plugin/patches.py` lists the patches of vLLM.
"""
