# SmolLM2-135M on Wikipedia paragraphs, for up to an hour on a CPU. docs/reference/results.md has what it showed.
#
#   alive train examples/smollm2-wikipedia.yaml data.path=paragraphs.jsonl
inherits: quickstart
optimizer:
  lr: 1.0e-5
actor:
  row_tokens: 2048
rollout:
  cpu_cache_gb: 2
eval:
  heldout_documents: 48
  every: 10
checkpoint:
  every: 0
run:
  dir: runs/smollm2-wikipedia
  steps: 30
