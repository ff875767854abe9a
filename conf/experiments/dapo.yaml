# ALIVE-DAPO: groups whose rewards are all equal are dropped, and the step plays more documents to replace them.
inherits: paper
objective:
  filter_groups: true
