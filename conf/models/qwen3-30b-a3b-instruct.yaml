# Qwen3-30B-A3B-Instruct with GSPO, on 32 GPUs of 80 GB or more, which train and generate in turns.
# It reasons at greater length, so solutions get more tokens.
inherits: 30b-moe
model:
  path: Qwen/Qwen3-30B-A3B-Instruct-2507
prompts:
  style: chat
  solver: {max_tokens: 4096}
run:
  dir: runs/qwen3-30b-a3b-instruct
