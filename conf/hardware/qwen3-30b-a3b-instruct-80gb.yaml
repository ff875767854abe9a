# Qwen3-30B-A3B-Instruct on 32 GPUs of 80 GB.
inherits: [qwen3-30b-a3b-instruct, 30b-on-80gb]
