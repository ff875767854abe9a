"""`alive launch --smoke`: a short job that says whether the real run would work, and what it would cost."""
