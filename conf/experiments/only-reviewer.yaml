# Only distillation of the teacher's reviews, for the whole run.
inherits: external
objective:
  terms: [distill]
