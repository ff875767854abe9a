from megatron_alive.checkpoint.hf_writer import write_peft  # noqa: F401
