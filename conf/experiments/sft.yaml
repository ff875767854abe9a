# Supervised fine-tuning on the corpus's own solutions.
# It needs servers only to evaluate, so after a GPU recipe `eval.heldout_documents=0` starts none.
inherits: rft
selfplay:
  solver: given
