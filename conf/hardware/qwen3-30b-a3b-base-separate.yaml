# Qwen3-30B-A3B-Base on 32 GPUs of 80 GB, for hosts with little memory: 16 train, and 16 others generate.
# Each half idles while the other works, but a node needs only an estimated 27 GB of host memory.
inherits: qwen3-30b-a3b-base-80gb
rollout: {servers: 4, tensor: 4}
run:
  dir: runs/qwen3-30b-a3b-base-separate
