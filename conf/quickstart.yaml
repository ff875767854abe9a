# Trains a 135M model for a few steps on two CPU cores, on a small model-written corpus that ships.
#
# A model this small cannot follow the default prompts. The prompts below are plain text with model-written examples,
# and ask for a single word. The solver is given the words before the mask, and only its next word is graded.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
data:
  path: builtin:sample
  max_tokens: 96
selfplay:
  documents_per_step: 4
  tasks_per_document: 6
  solutions_per_task: 6
  mask: ____
optimizer:
  lr: 2.0e-6
actor:
  row_tokens: 256
rollout:
  cpu_cache_gb: 1
  memory_share: 0.3  # A GPU may be driving a display too.
run:
  dir: runs/quickstart
  steps: 4
prompts:
  style: plain
  plain_format: "{prompt}"
  constructor:
    template: |-
      Copy one key word from each text.

      Text: A kettle heats water until it boils and turns into steam.
      Key word: steam

      Text: Hens lay eggs, and each egg may hatch into a chick.
      Key word: eggs

      Text: A pilot steers the plane, while a captain steers the ship.
      Key word: ship

      Text: Wool comes from sheep and keeps people warm in winter.
      Key word: warm

      Text: {document}
      Key word:
    pattern: '^[^\w\n]*(\w[\w-]*)[^\w-]'
    stop: ["\n"]
    max_tokens: 6
  solver:
    template: |-
      Text: A kettle heats water until it boils and turns into ____.
      Completed: it boils and turns into steam.

      Text: Hens lay ____, and each one may hatch into a chick.
      Completed: Hens lay eggs,

      Text: {query}
      Completed: {lead_in}
    pattern: '^[^\w\n]*(\w[\w-]*)[^\w-]'
    stop: ["\n", ".", ","]
    max_tokens: 4
  reviewer:
    template: |-
      A teacher reviews each guess at a hidden word, then scores it from 0 to 1.

      Hidden word: steam
      Guess: steam
      Review: The guess is right, because boiling water turns into steam.
      Score: 1.0

      Hidden word: eggs
      Guess: down
      Review: The guess is wrong, because it ignores what hatches.
      Score: 0.0

      Hidden word: ship
      Guess: boat
      Review: The guess is close, but the text needs a larger vessel.
      Score: 0.5

      Hidden word: {target}
      Guess: {answer}
      Review:
    pattern: 'Score: *(\d[\d.]*)(?=\s|$)'
    stop: ["\n\n", "Hidden word"]
    max_tokens: 40
  fcp:
    template: |-
      Text: A kettle heats water until it boils and turns into ____.
      Completed: it boils and turns into steam.

      Text: Hens lay ____, and each one may hatch into a chick.
      Completed: Hens lay eggs,

      Text: {query}
      Review: {critique}
      Completed: {lead_in}
