"""How the driver starts the ranks, and sends them commands."""
