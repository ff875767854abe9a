# The GRPO baseline: fixed questions, and exact match alone. The ratio and its clips stay the model recipe's.
inherits: no-constructor
selfplay:
  reviewer: none
objective:
  terms: [solver]
