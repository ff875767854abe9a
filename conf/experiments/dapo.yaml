# ALIVE-DAPO: groups with equal rewards leave their term, and more documents fill the step.
objective:
  filter_groups: true
