"""Files to documents: reading, chunking and their order."""
