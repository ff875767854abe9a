# A seeded random span stands in for the constructor.
inherits: no-reviewer
selfplay:
  constructor: random
objective:
  terms: [solver]
