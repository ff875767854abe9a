# The headline run, on 32 GPUs of 96 GB: 16 train and 16 generate. Experts are exchanged within a node.
inherits: gpu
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
  kernels: transformer_engine   # refuses torch's loop over 128 experts; `auto` accepts it
  row_tokens: 16384
rollout: {servers: 8, tensor: 2}
run:
  dir: runs/qwen3-30b-a3b-base
plan:
  gpu: h20
