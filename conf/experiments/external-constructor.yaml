# The model at constructor.url constructs the tasks.
inherits: paper
selfplay:
  constructor: external
