# Rejection fine-tuning: the likelihood of the policy's own solutions that match.
inherits: grpo
objective:
  terms: [sft]
