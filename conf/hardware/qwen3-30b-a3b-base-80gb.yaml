# Qwen3-30B-A3B-Base on 16 + 16 GPUs of 80 GB, with narrow servers. qwen3-30b-a3b-base-separate is faster on the same.
inherits: [qwen3-30b-a3b-base, 30b-on-80gb]
