# The loop for the tiny model of sizes_model.py. compare.py adds the paths.
model:
  dtype: float32
data:
  max_tokens: 16
selfplay:
  documents_per_step: 8
  tasks_per_document: 2
  solutions_per_task: 6
  mask: _
  max_masked_share: 1
objective:
  constructor_kl: 0.5    # Without it so small a constructor soon forgets how to copy a span.
optimizer:
  lr: 1.0e-3
rollout:
  cpu_cache_gb: 1
  max_logprob_gap: 0.01
eval:
  heldout_documents: 128
  masks_per_document: 1
checkpoint:
  every: 0
run:
  steps: 200
  tokens: 20000
  tensorboard: false
prompts:
  style: plain
  plain_format: "{prompt}"
  constructor: {template: "{document} Hide", pattern: '(.+)', stop: [], max_tokens: 7}
  solver: {template: "{query} Solve", pattern: '(.+)', stop: [], max_tokens: 7}
  reviewer: {template: "Review {target} against {answer} Verdict", pattern: ' ([\d.]+)$', stop: [], max_tokens: 8}
  fcp: {template: "{query} {critique} Solve"}
  retry_hint: "{query} {critique} Solve"
