# Qwen3-30B-A3B-Base on 32 GPUs of 80 GB.
inherits: [qwen3-30b-a3b-base, 30b-on-80gb]
