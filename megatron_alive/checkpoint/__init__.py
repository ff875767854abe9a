"""Model families, and reading and writing their weights in either format."""
