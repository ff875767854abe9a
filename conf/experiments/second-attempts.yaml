# The default, and two more terms: second attempts after a critique, and the reviewer's own verdicts.
selfplay:
  second_attempts: 2
objective:
  terms: [constructor, solver, fcp, reviewer]
