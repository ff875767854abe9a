# Qwen3-8B-Base with GRPO, on 32 GPUs of 80 GB or more, which train and generate in turns.
inherits: [gpu, base-prompts]
model:
  path: Qwen/Qwen3-8B-Base
prompts:
  style: plain
parallel: {tensor: 2, data: 16}
actor:
  row_tokens: 16384
rollout: {colocate: true, servers: 8, tensor: 4}
run:
  dir: runs/qwen3-8b
