# Qwen3-8B-Base with GRPO, on 32 GPUs of 80 GB or more.
inherits: [gpu, base-prompts]
model:
  path: Qwen/Qwen3-8B-Base
prompts:
  style: plain
parallel: {tensor: 2, data: 8}
rollout: {servers: 8, tensor: 2}
run:
  dir: runs/qwen3-8b
