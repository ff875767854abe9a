# A second model constructs, and trains on the constructor's term alone.
selfplay:
  constructor: decoupled
