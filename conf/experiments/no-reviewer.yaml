# w/o Reviewer, and the PretrainZero-style baseline: exact match is the only reward.
selfplay:
  reviewer: none
objective:
  terms: [constructor, solver]
