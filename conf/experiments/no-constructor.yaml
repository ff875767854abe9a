# w/o Constructor: the corpus's own questions are the tasks.
selfplay:
  constructor: questions
objective:
  terms: [solver, fcp]
