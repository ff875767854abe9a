from megatron_alive.base.json_files import decode_array, encode_array  # noqa: F401
