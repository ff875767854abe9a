# The loop for the tiny model of world.py, whose prompts are a word or two. compare.py adds the paths.
model:
  dtype: float32
data:
  max_tokens: 16
selfplay:
  documents_per_step: 10
  tasks_per_document: 3
  solutions_per_task: 4
  mask: _
  random_words: 1
objective:
  algorithm: gspo
  updates_per_step: 2
  # Without these so small a model soon forgets its formats, and its constructor hides only one kind of word.
  constructor_kl: 0.5
  solver_kl: 0.05
optimizer:
  lr: 8.0e-4
rollout:
  cpu_cache_gb: 1
  max_logprob_gap: 0.01
eval:
  heldout_documents: 250
  masks_per_document: 2
checkpoint:
  every: 0
run:
  steps: 200
  tokens: 40000
  tensorboard: false
  episodes_kept: 2
prompts:
  style: plain
  plain_format: "{prompt}"
  # Two roles' outputs are just as long as their format, and so count as cut off. A solution must end, for FCP.
  constructor: {template: "{document} Hide", pattern: '^(\w+)$', stop: [], max_tokens: 1}
  # A solution names its clue, and then answers: "after Monday Tuesday".
  solver: {template: "{query} Solve", pattern: '^\w+ \w+ (\w+)$', stop: [], max_tokens: 4}
  reviewer: {template: "Review {answer} {target}", pattern: '\b([01])$', stop: [], max_tokens: 2}
  fcp: {template: "{query} {critique} Solve"}
  retry_hint: "{query} {critique} Solve"
