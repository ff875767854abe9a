# Qwen2.5-7B with GRPO, on 32 GPUs of 80 GB or more, which train and generate in turns.
inherits: qwen3-8b
model:
  path: Qwen/Qwen2.5-7B
run:
  dir: runs/qwen2.5-7b
