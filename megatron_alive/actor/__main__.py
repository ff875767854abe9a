"""The program that torchrun starts for each rank. Between commands it waits on the driver's socket, not in NCCL."""

import os
import queue
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Client, Connection
from typing import Any

from megatron_alive.actor.libraries import load_transformer_engine
from megatron_alive.actor.memory import shortage_in
from megatron_alive.actor.messages import HEARTBEAT_SECONDS, Failure, Heartbeat, StopRequest
from megatron_alive.actor.patches.cpu import skip_gpu_imports
from megatron_alive.base.child import die_with_parent
from megatron_alive.base.errors import RunError, UserError
from megatron_alive.base.imports import hidden, postpone_collections, resume_collections
from megatron_alive.base.key import run_key
from megatron_alive.base.progress import progress_count


class DriverConnection:
    """A thread of its own sends heartbeats and reads, so the driver is in touch also during a long command."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self.commands: queue.Queue[tuple[str, tuple[Any, ...]] | None] = queue.Queue()  # None when the driver has left
        self.stop_requested = threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: object) -> None:
        with self._sending:
            self._connection.send(message)

    def _listen(self) -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    self.send(Heartbeat(progress_count()))
                    if not self._connection.poll(HEARTBEAT_SECONDS):
                        continue
                    message = self._connection.recv()
                    if isinstance(message, StopRequest):
                        self.stop_requested.set()
                    else:
                        self.commands.put(message)
        finally:
            self.commands.put(None)


def main(host: str, port: str) -> None:
    """Connects to the driver, and carries out its commands until it hangs up."""
    postpone_collections()
    skip_gpu_imports()
    load_transformer_engine()
    with hidden("wandb"):  # Megatron's timers could write to it, but only the driver records anything.
        from megatron_alive.actor.worker import Worker

    resume_collections()
    with Client((host, int(port)), authkey=run_key().encode()) as connection:
        connection.send(int(os.environ["RANK"]))
        driver = DriverConnection(connection)
        worker = Worker(driver.stop_requested)
        for command, arguments in iter(driver.commands.get, None):
            try:
                reply = getattr(worker, command)(*arguments)
            except (UserError, RunError) as error:
                reply = Failure(time.time(), error=error)
            except BaseException as error:  # torch's checkpoint errors are no Exception
                traceback.print_exc()
                reply = Failure(time.time(), report=traceback.format_exc(), shortage=shortage_in(error))
            driver.send(reply)


if __name__ == "__main__":
    die_with_parent()  # torchrun gives each rank a session of its own, so nothing else would end it.
    main(*sys.argv[1:])
    # Other ranks may be gone, and tearing down the process groups would wait for them.
    os._exit(0)
