"""vLLM's own command line, run in a fork of a process that has imported it, which saves most of a server's start.

The agent starts `ask` in the server's place. That hands its arguments, environment, file limit and log to `listen`,
and then only waits. The server ends when it does, and it ends when the server does.
"""

import gc
import json
import os
import resource
import runpy
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager
from importlib import import_module
from multiprocessing.connection import wait  # Unlike select, it takes descriptors past 1,023.
from pathlib import Path

MODULE = "megatron_alive.rollout.vllm_plugin.serve"
# What the command line imports before it reads its arguments, and what every engine imports afterwards.
PRELOADED = (
    *(f"vllm.entrypoints.cli.{name}" for name in ("benchmark.main", "launch", "openai", "run_batch", "serve")),
    "vllm.model_executor.layers.quantization.online.base",
    *(f"vllm.model_executor.models.{name}" for name in ("llama", "qwen3", "qwen3_moe")),
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.cpu.standalone_model_runner",
)
REQUEST_BYTES = 2**20


@contextmanager
def forking_python():
    """Yields a program for $ALIVE_VLLM_PYTHON, whose servers are such forks."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        address, python, script = f"{folder}/socket", Path(folder, "python"), [sys.executable, "-P", __file__]
        listener.bind(address)
        listener.listen()
        python.write_text(f'#!/bin/sh\nexec {shlex.join([*script, "ask", address])} "$@"\n')
        python.chmod(0o700)
        command = [*script, "listen", str(listener.fileno())]
        with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]):
            listener.close()  # or a server would wait for ever if that process failed
            yield python


def ask(address, *arguments):
    """Takes the arguments of a Python interpreter. Whatever is no server goes to a real one."""
    if arguments[:3] != ("-m", MODULE, "serve"):
        os.execv(sys.executable, [sys.executable, *arguments])
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # The agent ignores it, but vLLM would not.
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(address)
        request = {"arguments": arguments[2:], "environment": dict(os.environ), "folder": str(Path.cwd())}
        request["open_files"] = resource.getrlimit(resource.RLIMIT_NOFILE)
        socket.send_fds(connection, [json.dumps(request).encode()], [sys.stderr.fileno()])
        status = int(connection.recv(REQUEST_BYTES))
    if status < 0:
        signal.raise_signal(-status)
    sys.exit(status)


def listen(listener):
    """Forks for each request, until this process's input closes."""
    with socket.socket(fileno=int(listener)) as listening:
        while sys.stdin not in wait([listening, sys.stdin]):
            with listening.accept()[0] as connection:
                message, (log,), _, _ = socket.recv_fds(connection, REQUEST_BYTES, 1)
                request = json.loads(message)
                os.environ.clear()
                os.environ.update(request["environment"])
                if "vllm" not in sys.modules:
                    _preload()  # Only a server's environment tells vLLM its platform.
                if os.fork() == 0:
                    try:
                        _watch(connection, _start_server(request, log))
                    finally:
                        os._exit(0)
                os.close(log)


def _preload():
    gc.disable()
    for name in PRELOADED:
        import_module(name)
    # Asking torch for GPUs is enough to make vLLM spawn its engine, which would import everything again.
    import_module("vllm.utils.system_utils").cuda_is_in_bad_fork = lambda: False
    gc.freeze()  # A collection in a server would visit all that is imported, and so copy its pages.
    gc.enable()


def _start_server(request, log):
    if server := os.fork():
        os.setpgid(server, server)
        return server
    try:
        os.dup2(log, sys.stdout.fileno())
        os.dup2(log, sys.stderr.fileno())
        os.chdir(request["folder"])
        resource.setrlimit(resource.RLIMIT_NOFILE, request["open_files"])
        sys.argv[1:] = request["arguments"]
        # Python has read this variable already, when it started.
        sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        runpy.run_module(MODULE, run_name="__main__")
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _watch(connection, server):
    """Ends the server and its workers when either it or the process that asked for it has ended."""
    wait([connection, os.pidfd_open(server)])
    os.killpg(server, signal.SIGKILL)
    connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(server, 0)[1]))


if __name__ == "__main__":
    {"ask": ask, "listen": listen}[sys.argv[1]](*sys.argv[2:])
