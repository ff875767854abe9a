# Supervised fine-tuning on the corpus's own solutions. It starts no server.
inherits: rft
selfplay:
  solver: given
