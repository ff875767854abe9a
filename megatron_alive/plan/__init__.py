"""What a run will need, from the model's config.json alone."""
