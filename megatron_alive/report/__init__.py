"""A run's records and what it prints."""
