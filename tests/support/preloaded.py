"""Imported once by the process from which the tests' ranks are forked."""

import os

os.environ.update(TORCHDYNAMO_DISABLE="1", OMP_NUM_THREADS="1")

from megatron_alive.actor.patches.cpu import skip_gpu_imports

skip_gpu_imports()

import megatron_alive.actor.worker  # noqa: E402, F401
