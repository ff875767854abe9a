# A control that is not in the paper: each solution gets the score and critique of a random one of its task.
inherits: paper
selfplay:
  shuffle_reviews: true
