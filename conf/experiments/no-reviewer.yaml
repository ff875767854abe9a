# w/o Reviewer: exact match is the only reward.
selfplay:
  reviewer: none
objective:
  terms: [constructor, solver]
