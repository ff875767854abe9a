# How both Qwen3-30B-A3B models train: on 32 GPUs of 80 GB or more, which train and generate in turns.
# A node needs about 235 GB of host memory, by an estimate that holds for Transformer Engine's layers and for torch's.
# Each expert-parallel group stays within one node.
inherits: large-moe
parallel: {expert: 8, data: 32}
actor:
  row_tokens: 16384
# A decoding step mostly reads weights, so wide servers are faster. Beyond four GPUs they repeat the KV cache.
rollout: {colocate: true, servers: 8, tensor: 4}
