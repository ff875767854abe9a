# Qwen3-30B-A3B-Instruct on 16 + 16 GPUs of 80 GB, for hosts with little memory.
inherits: [qwen3-30b-a3b-instruct, 30b-on-80gb]
