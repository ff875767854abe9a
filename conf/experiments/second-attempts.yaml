# The default, and two more terms: second attempts after a critique, and the reviewer's own verdicts.
objective:
  terms: [constructor, solver, fcp, retry, reviewer]
