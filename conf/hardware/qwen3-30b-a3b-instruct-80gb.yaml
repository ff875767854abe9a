# The same as qwen3-30b-a3b-instruct, which fits GPUs of 80 GB.
inherits: qwen3-30b-a3b-instruct
