# Varies the number of experts at a fixed active size.
# Qwen3-0.6B is upcycled with two experts per token, and every run generates the same number of tokens.
# All models start out computing the same function.
# Each run takes one node with eight 80 GB GPUs.
#   alive sweep experts --cluster cluster.yaml
dir: runs/sweep-experts
tokens: 500_000_000
jobs: 4
seeds: [0, 1]
inherits: [gpu, base-prompts]
settings:
  model: {path: Qwen/Qwen3-0.6B-Base}
  data: {preset: wikipedia}
  prompts: {style: plain}
  objective: {algorithm: gspo, updates_per_step: 4}
  parallel: {data: 8, expert: 4}
  rollout: {colocate: true, servers: 8}
  eval: {heldout_documents: 512, benchmarks: [gsm8k, mmlu-pro], limit: 500, every: 128}
backbones:
  dense: {settings: {parallel: {expert: 1}}}
  experts-4: {upcycle: {experts: 4, active: 2}}
  experts-8: {upcycle: {experts: 8, active: 2}}
  experts-16: {upcycle: {experts: 16, active: 2}}
  experts-32: {upcycle: {experts: 32, active: 2}}
