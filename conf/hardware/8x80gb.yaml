# Qwen3-8B on one machine with eight 80 GB GPUs: four for the actor and four for rollouts.
inherits: qwen3-8b
parallel: {data: 2}
rollout: {servers: 4, tensor: 1}
run:
  dir: runs/8x80gb
