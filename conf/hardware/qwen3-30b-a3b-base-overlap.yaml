# Qwen3-30B-A3B-Base on 32 GPUs of 80 GB: 16 train while 16 generate, one step ahead.
# Unlike in the paper, the rollouts are then up to one step old. Importance weights correct for that.
inherits: qwen3-30b-a3b-base-separate
rollout:
  max_staleness: 1
run:
  dir: runs/qwen3-30b-a3b-base-overlap
