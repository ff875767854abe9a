# Tasks hide a seeded random span instead of one that the constructor chose.
inherits: [paper, no-reviewer]
selfplay:
  constructor: random
objective:
  terms: [solver]
