# How both Qwen3-30B-A3B models train: with GSPO, on 32 GPUs of 96 GB, 16 for the actor and 16 for rollouts.
# Each expert-parallel group stays within one node. That it fits is traced with Transformer Engine's layers.
inherits: gpu
objective:
  algorithm: gspo
  clip_low: 3.0e-4
  clip_high: 4.0e-4
  updates_per_step: 4
parallel: {expert: 8, data: 16}
actor:
  kernels: transformer_engine   # Set `auto` to allow torch's kernels too.
  row_tokens: 16384
rollout: {servers: 8, tensor: 2}
plan:
  gpu: h20
