"""`make bench`: this project beside its peers, as ratios within one run. docs/reference/results.md has the method."""
