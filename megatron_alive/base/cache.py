from megatron_alive.base.disk import cache_folder  # noqa: F401
