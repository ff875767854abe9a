from megatron_alive.base.child import die_with_parent  # noqa: F401
