# A copy of the starting model, or constructor.path, constructs and never trains.
selfplay:
  constructor: frozen
