# The same as qwen3-30b-a3b-base, which is colocated, in a run folder of its own.
inherits: qwen3-30b-a3b-base
run:
  dir: runs/qwen3-30b-a3b-base-colocated
