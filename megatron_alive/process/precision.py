from megatron_alive.process.machine import precision_environment  # noqa: F401
