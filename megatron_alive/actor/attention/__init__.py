"""Attention over a row's prefix tree, on every device."""
