"""Says what goes into the wheel; the metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    # The recipes sit at the top of the checkout, where people look for them, and inside the installed package.
    packages=[*find_packages(include=["megatron_alive*"]), "megatron_alive.conf"],
    package_dir={"megatron_alive.conf": "conf"},
    package_data={
        "megatron_alive.conf": ["**/*.yaml"],
        "megatron_alive.corpus": ["*.jsonl"],
        "megatron_alive.report": ["assets/*"],
        "megatron_alive.launch": ["launcher.lock", "shell/*.sh"],
    },
)
