# PretrainZero (arXiv 2512.03442): no reviewer, no frequent spans, and no group that is all right or all wrong.
# docs/guides/experiments.md has the source's batch and rate, which here stay those of the model's recipe.
inherits: [paper, no-reviewer]
selfplay:
  max_occurrences: 7
objective:
  filter_groups: true
  max_rounds: 1
