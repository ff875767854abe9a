# Qwen3-4B-Base with GRPO, on 16 GPUs of 80 GB or more, which train and generate in turns.
inherits: qwen3-8b
model:
  path: Qwen/Qwen3-4B-Base
parallel: {tensor: 1}
rollout: {tensor: 2}
run:
  dir: runs/qwen3-4b
