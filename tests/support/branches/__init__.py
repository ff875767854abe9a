"""Branch coverage at little cost: `sitecustomize` notes the branches, and `__main__` hands them to coverage.py."""
