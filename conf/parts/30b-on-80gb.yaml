# Fits either Qwen3-30B-A3B on 32 GPUs of 80 GB, for hosts with little memory: 16 train, and 16 others generate.
parallel: {pipeline: 2, data: 8}    # Two stages halve each GPU's weights and gradients.
actor:
  row_tokens: 8192                  # Smaller micro-batches shrink the pipeline bubble.
rollout: {colocate: false, servers: 8, tensor: 2}
