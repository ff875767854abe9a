# Only the constructor's term trains. Its reward needs solutions, but no reviews.
inherits: no-reviewer
objective:
  terms: [constructor]
