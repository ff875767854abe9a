"""Advantages, sample weights and losses, as pure functions."""
