# The model at constructor.url constructs.
selfplay:
  constructor: external
