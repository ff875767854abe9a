"""Models behind an OpenAI-compatible endpoint: the teacher, and an external constructor."""
