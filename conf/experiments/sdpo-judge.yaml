# SDPO-Judge: the policy learns from a slow copy of itself, which sees a right solution or the teacher's critique.
inherits: no-constructor
selfplay:
  reviewer: teacher
objective:
  terms: [sdpo]
teacher:
  warmup_steps: 0
