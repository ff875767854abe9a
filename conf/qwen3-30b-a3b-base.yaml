# Qwen3-30B-A3B-Base with GSPO, on 32 GPUs of 96 GB: 16 for the actor and 16 for rollouts.
# Each expert-parallel group stays within one node. That it fits is traced with Transformer Engine's layers.
inherits: [gpu, base-prompts]
model:
  path: Qwen/Qwen3-30B-A3B-Base
prompts:
  style: plain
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
run:
  dir: runs/qwen3-30b-a3b-base
plan:
  gpu: h20
