# The headline run on 32 GPUs of 80 GB. Two pipeline stages halve each GPU's weights and gradients.
inherits: qwen3-30b-a3b-base
parallel: {pipeline: 2, data: 8}
actor:
  row_tokens: 8192              # more rows, so that the stages wait less for each other
plan:
  gpu: h100
