# Qwen3-8B on one machine with eight 80 GB GPUs, which train and generate in turns.
# The host needs an estimated 235 GB, since the optimizer waits there in between.
inherits: qwen3-8b
parallel: {data: 4}
rollout: {servers: 4, tensor: 2}
run:
  dir: runs/8x80gb
