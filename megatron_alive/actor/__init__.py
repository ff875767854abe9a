"""The Megatron-Core trainer, and the driver's handle on its ranks."""
