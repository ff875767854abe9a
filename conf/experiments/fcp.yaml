# The FCP baseline: fixed questions, and only the feedback-conditioned term. Add `external` for a teacher's feedback.
inherits: no-constructor
objective:
  terms: [fcp]
teacher:
  warmup_steps: 0
