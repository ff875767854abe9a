# A second model constructs the tasks, and is trained only on the constructor term.
inherits: paper
selfplay:
  constructor: decoupled
