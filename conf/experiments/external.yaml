# ALIVE-External: the teacher writes every review, for the whole run.
inherits: paper
selfplay:
  reviewer: teacher
