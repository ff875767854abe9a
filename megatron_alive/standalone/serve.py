"""`alive serve`: a server that runs give in `rollout.urls`, set up exactly as one that they start themselves."""

import os
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from megatron_alive.base.errors import Interrupted, UserError
from megatron_alive.base.key import KEY_VARIABLE
from megatron_alive.base.stop import Stop
from megatron_alive.checkpoint.fingerprint import checked_weight_files
from megatron_alive.checkpoint.manifest import is_megatron
from megatron_alive.config.layout import architecture_problems
from megatron_alive.config.schema import Config
from megatron_alive.config.variants import resolve, served_model
from megatron_alive.driver.inputs import suited_to_model
from megatron_alive.driver.preflight import open_model
from megatron_alive.driver.servable import servable_folder
from megatron_alive.models.locate import locate_model
from megatron_alive.process.agent import HOST, PORT, Agent, local_agent
from megatron_alive.process.machine import visible_gpus
from megatron_alive.process.placement import decide_sharing
from megatron_alive.rollout.command import server_spec


def serve(config: Config, host: str, port: int) -> None:
    if len(os.environ.get(KEY_VARIABLE, "")) < 16:
        raise UserError(
            f"Set {KEY_VARIABLE} to a secret of 16 or more characters, here and for the run that will connect."
        )
    folder = locate_model(config.model.path)
    model = served_model(config.model.path, config.rollout)
    opened = open_model(model, folder)
    if problems := list(
        architecture_problems(config.parallel, config.lora.adapters, model.tensor, opened.architecture, config.rollout)
    ):
        raise UserError(*problems)
    checked_weight_files(folder, opened.architecture)
    sharing = decide_sharing([model], config.rollout, on_gpu=bool(visible_gpus()))
    context = opened.with_prompts(resolve(suited_to_model(config, folder)).prompts, config.data.max_tokens).context
    # vLLM cannot load a Megatron checkpoint, so such a server has random weights until a run publishes.
    loads_weights = not is_megatron(folder)
    # Under an agent, since vLLM's engine outlives its server when that is killed.
    with (
        _claiming_port(host, port),
        tempfile.TemporaryDirectory() as meeting,
        Stop() as stop,
        local_agent(Path(meeting, "server"), "127.0.0.1", {}) as process,
    ):
        servable = servable_folder(opened, loads_weights, Path(meeting))
        spec = server_spec(config, sharing, servable, context, loads_weights)
        command = [{HOST: host, PORT: str(port)}.get(argument, argument) for argument in spec.command]
        command.insert(command.index("--port"), f"--served-model-name={folder}")  # A teacher's client asks by name.
        agent = Agent(Path(meeting), "server", replace(spec, command=command), Path("/dev/stdout"))
        agent.process = process
        with suppress(Interrupted):
            while True:
                time.sleep(0.25)
                stop.check()
                agent.check()


@contextmanager
def _claiming_port(host: str, port: int) -> Iterator[None]:
    """vLLM binds with SO_REUSEADDR, so a second server on a port would load its model and seem to start as well."""
    with socket.socket(socket.AF_UNIX) as claim:
        try:
            # A server listens only once it has started. Until then this name, which is no file, marks the port.
            claim.bind(f"\0megatron-alive-{host}-{port}")
            socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
        except (OSError, OverflowError) as error:
            raise UserError(f"Cannot serve on {host}, port {port}: {error}. Choose another --port or --host.") from None
        yield
