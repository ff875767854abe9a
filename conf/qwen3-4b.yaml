# GRPO on 16 GPUs of 80 GB or more. A document stays on one server, so more than 8 would idle.
inherits: qwen3-8b
model:
  path: Qwen/Qwen3-4B-Base
parallel: {tensor: 1}
rollout: {tensor: 1}
run:
  dir: runs/qwen3-4b
