# Only the solver's and the FCP term train.
objective:
  terms: [solver, fcp]
teacher:
  warmup_steps: 0
