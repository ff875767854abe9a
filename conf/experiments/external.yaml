# ALIVE-External: the teacher writes every review, for the whole run.
selfplay:
  reviewer: teacher
