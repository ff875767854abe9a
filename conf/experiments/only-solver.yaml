# Trains only the solver and FCP terms.
inherits: paper
objective:
  terms: [solver, fcp]
teacher:
  warmup_steps: 0
