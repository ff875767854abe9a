# Qwen3-30B-A3B-Base on eight 80 GB GPUs, which train and generate in turns. It takes the fewest GPU-hours.
# It needs about 490 GB of host memory, by an estimate that holds for Transformer Engine's layers and for torch's:
# the optimizer waits there while the servers generate.
inherits: qwen3-30b-a3b-base
parallel: {tensor: 4, data: 2}
rollout: {servers: 2}
run:
  dir: runs/qwen3-30b-a3b-base-1node
