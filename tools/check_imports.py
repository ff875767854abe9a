"""Fails unless this environment has what its side of a GPU run imports: check_imports.py trainer|server"""

import ctypes
import inspect
import os
import sys
from importlib import import_module
from importlib.metadata import entry_points

MODULES = {
    "trainer": [
        "megatron_alive.launch.job",
        "megatron_alive.actor.worker",
        "transformers",
        "transformer_engine.pytorch",
        "fused_weight_gradient_mlp_cuda",
    ],
    "server": ["vllm", "megatron_alive.rollout.guard", "megatron_alive.rollout.file_engine"],
}


def main(side: str) -> None:
    for name in MODULES[side]:
        import_module(name)
    if side == "server" and "megatron_alive" not in entry_points(group="vllm.general_plugins").names:
        sys.exit("vLLM will not find this project's plugin.")
    if side == "trainer":
        attention = import_module("torch.nn.attention.varlen").varlen_attn
        if not {"window_size", "enable_gqa"} <= inspect.signature(attention).parameters.keys():
            sys.exit("This torch's varlen_attn is too old. Build on a newer image, with --build-arg BASE=...")
        ours, servers = ctypes.c_int(), ctypes.c_int()
        import_module("megatron_alive.rollout.nccl").call("ncclGetVersion", ours)
        ctypes.CDLL(os.environ.get("VLLM_NCCL_SO_PATH", "libnccl.so.2")).ncclGetVersion(ctypes.byref(servers))
        if ours.value != servers.value:
            sys.exit(f"The trainer has NCCL {ours.value}, but the servers would have {servers.value}.")
    print(f"The {side}'s imports work.")


if __name__ == "__main__":
    main(sys.argv[1])
