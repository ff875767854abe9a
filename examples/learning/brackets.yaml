# Granite 3.1 1B-A400M finds a hidden number in two chained calculations, such as `(8 * 3) + 40 = 64`.
# compare.py adds the corpus. The examples are model-written.
inherits: granite-1b-a400m
model:
  dtype: bfloat16
  float32_head: false
data:
  max_tokens: 32
selfplay:
  documents_per_step: 8
  tasks_per_document: 2
  solutions_per_task: 6
  mask: x
  random_words: 1
objective:    # At this rate, GSPO's usual range would clip 80% of the second update.
  clip_low: 0.05
  clip_high: 0.05
lora:
  targets: [attention]
optimizer:
  lr: 3.0e-4
actor:
  recompute: false
  row_tokens: 1280
eval:
  heldout_documents: 400
  masks_per_document: 1
checkpoint:
  every: 0
run:
  steps: 100
  tokens: 15000
  tensorboard: false
prompts:
  style: plain
  system: ""
  plain_format: "{prompt}\nA:"
  constructor:
    template: "Copy one of the four numbers in {document}"
    examples:
      - {fields: {document: "(6 * 4) + 7 = 31"}, reply: " 6"}
      - {fields: {document: "5 * (9 - 2) = 35"}, reply: " 35"}
      - {fields: {document: "50 - (13 + 8) = 29"}, reply: " 8"}
      - {fields: {document: "(14 + 4) / 2 = 9"}, reply: " 14"}
    pattern: '(\d+)'
    stop: ["\n"]
    max_tokens: 5
  solver:
    template: "Solve {query}"
    examples:
      - {fields: {query: "(x * 4) + 7 = 31"}, reply: " x * 4 = 24, so x = 6"}
      - {fields: {query: "5 * (9 - 2) = x"}, reply: " 9 - 2 = 7, so x = 35"}
      - {fields: {query: "(14 + 4) / x = 3"}, reply: " 14 + 4 = 18, so x = 6"}
      - {fields: {query: "(20 - x) * 3 = 45"}, reply: " 20 - x = 15, so x = 5"}
    pattern: '= ?(\d+)\.?\s*$'
    stop: ["\n"]
    max_tokens: 40
  reviewer:    # The pattern takes the whole verdict, since a solver that reads a wrong answer tends to repeat it.
    template: "{query}, with x = {target}.\nIs {answer} equal to {target}?"
    examples:
      - fields: {query: "(x * 4) + 7 = 31", answer: "34", target: "6"}
        reply: " 34 differs from 6, so score 0. The bracket is 6 * 4 = 24."
      - fields: {query: "5 * (9 - 2) = x", answer: "35", target: "35"}
        reply: " 35 equals 35, so score 1. Good."
      - fields: {query: "(14 + 4) / x = 3", answer: "54", target: "6"}
        reply: " 54 differs from 6, so score 0. The bracket is 14 + 4 = 18."
      - fields: {query: "(20 - x) * 3 = 45", answer: "5", target: "5"}
        reply: " 5 equals 5, so score 1. Good."
      - fields: {query: "50 - (8 + x) = 29", answer: "12", target: "13"}
        reply: " 12 differs from 13, so score 0. The bracket is 8 + 13 = 21."
    pattern: '^[^.]*score (\d(?:\.\d+)?)\.?'
    stop: ["\n"]
    max_tokens: 36
  fcp:
    template: "The review will say: {critique}\nSolve {query}"
  retry_hint: "\n{critique}"
