# Teaches SmolLM2-135M to find a hidden number in `9 * 14 = 126`, in minutes on two CPU cores.
# The corpus is generated, and the examples are model-written. `data.path` takes any corpus of such equations.
model:
  path: HuggingFaceTB/SmolLM2-135M
  dtype: float32
data:
  path: builtin:equations
  max_tokens: 24
selfplay:
  documents_per_step: 4
  tasks_per_document: 3
  solutions_per_task: 8
  mask: x
optimizer:
  lr: 1.0e-5
actor:
  row_tokens: 640    # holds most steps whole, and keeps the run within 10 GB
rollout:
  cpu_cache_gb: 1
  memory_share: 0.3  # A GPU may be driving a display too.
eval:
  heldout_documents: 150
  masks_per_document: 3
checkpoint:
  every: 0
run:
  dir: runs/equations
  steps: 16
prompts:
  style: plain
  plain_format: "{prompt}"
  constructor:
    template: "Q: {document}\nHide the number"
    examples:
      - {fields: {document: "7 * 13 = 91"}, reply: " 91"}
      - {fields: {document: "53 - 18 = 35"}, reply: " 53"}
      - {fields: {document: "17 + 26 = 43"}, reply: " 26"}
    pattern: '(\d+)'
    stop: ["\n"]
    max_tokens: 6
  solver:
    template: "Q: {query}\nA: x ="
    examples:
      - {fields: {query: "x * 6 = 54"}, reply: " 54 / 6 = 9"}
      - {fields: {query: "x - 5 = 7"}, reply: " 7 + 5 = 12"}
      - {fields: {query: "7 * 3 = x"}, reply: " 7 * 3 = 21"}
      - {fields: {query: "x - 8 = 35"}, reply: " 35 + 8 = 43"}
      - {fields: {query: "x - 4 = 9"}, reply: " 9 + 4 = 13"}
    pattern: '(?:^|=) ?(\d+)\.?\s*$'
    stop: ["\n"]
    max_tokens: 18
  reviewer:
    template: "Q: {query}\nA: x ={solution}Right answer: {target}\nReview:"
    examples:
      - {fields: {query: "9 * x = 126", solution: " 126 / 9 = 14\n", target: "14"}, reply: " It divides, and is right. Score: 1"}
      - {fields: {query: "x + 26 = 43", solution: " 43 + 26 = 69\n", target: "17"}, reply: " It should subtract. Score: 0"}
      - {fields: {query: "x - 18 = 35", solution: " 35 + 18 = 54\n", target: "53"}, reply: " It adds, but slips. Score: 0.5"}
    pattern: 'Score: (\d(?:\.\d+)?)'
    stop: ["\n"]
    max_tokens: 16
  fcp:
    template: "Q: {query}\nReview: {critique}\nA: x ="
  retry_hint: "Q: {query}\nReview: {critique}\nA: x ="
