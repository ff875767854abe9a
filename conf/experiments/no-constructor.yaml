# w/o Constructor: the corpus's own questions are the tasks.
inherits: paper
selfplay:
  constructor: questions
objective:
  terms: [solver, fcp]
