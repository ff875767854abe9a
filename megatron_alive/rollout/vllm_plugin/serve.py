"""vLLM's own command line, with less to do before it serves. It takes the same arguments."""

import os
from importlib import import_module

from megatron_alive.base.imports import hidden, postpone_collections
from megatron_alive.rollout.vllm_plugin import KERNELS_VARIABLE


def main() -> None:
    if os.environ.get(KERNELS_VARIABLE):
        # These two import a GPU's kernels and number formats if they are installed, which takes a second on a CPU too.
        with hidden("b12x", "ml_dtypes"):
            import_module("vllm.utils.b12x")
            import_module("tvm_ffi")
    from vllm.entrypoints.cli.main import main

    main()


# On a GPU vLLM spawns its engine and workers, which import this module under the second name before anything else.
if __name__ in ("__main__", "__mp_main__"):
    postpone_collections()  # until `entry_points.register`
if __name__ == "__main__":
    main()
