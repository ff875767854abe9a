# Trains only the constructor term. Its reward needs solutions, but no reviews.
inherits: [paper, no-reviewer]
objective:
  terms: [constructor]
