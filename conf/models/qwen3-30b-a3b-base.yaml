# Qwen3-30B-A3B-Base with GSPO, on 32 GPUs of 80 GB or more, which train and generate in turns.
inherits: [30b-moe, base-prompts]
model:
  path: Qwen/Qwen3-30B-A3B-Base
prompts:
  style: plain
run:
  dir: runs/qwen3-30b-a3b-base
