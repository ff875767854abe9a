# Trains the backbones of the paper's Table 1 on Wikipedia, for the same number of steps.
# Each backbone's recipe sets its parallel layout and objective.
#   alive sweep backbones --cluster cluster.yaml
dir: runs/sweep-backbones
steps: 2048
jobs: 3
settings:
  data: {preset: wikipedia}
  eval: {heldout_documents: 512, benchmarks: [table1], limit: 500, every: 256}
backbones:
  qwen3-4b: {inherits: [qwen3-4b, paper]}
  qwen3-8b: {inherits: [qwen3-8b, paper]}
  qwen3-30b-a3b: {inherits: [qwen3-30b-a3b-base, paper]}
