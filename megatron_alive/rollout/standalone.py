"""`alive serve`: a server that runs give in `rollout.urls`, set up exactly as one that they start themselves."""

import os
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from megatron_alive.checkpoint.architecture import read_architecture
from megatron_alive.checkpoint.locate import locate_model
from megatron_alive.checkpoint.manifest import is_megatron
from megatron_alive.config.layout import model_problems
from megatron_alive.config.schema import Config
from megatron_alive.errors import UserError
from megatron_alive.launch.agent import HOST, PORT, Agent, tethered_agent
from megatron_alive.launch.site import Site, visible_gpus
from megatron_alive.launch.stop import Interrupted, Stop
from megatron_alive.preflight import open_prompts
from megatron_alive.rollout.command import server_order
from megatron_alive.secret import VARIABLE


def serve(config: Config, host: str, port: int) -> None:
    if len(os.environ.get(VARIABLE, "")) < 16:
        raise UserError(f"Set {VARIABLE} to a secret of 16 or more characters, here and for the run that will connect.")
    folder = locate_model(config.model.path)
    model = read_architecture(folder)
    if problems := list(model_problems(config, model)):
        raise UserError(*problems)
    site = Site(host, bool(visible_gpus()), [], [], config.rollout.shared_gpus)
    _, context = open_prompts(config, folder, model)
    order = server_order(
        config, folder, context, site.transport(config), site.on_gpu, site.shared_gpus, loads=not is_megatron(folder)
    )
    command = [{HOST: host, PORT: str(port)}.get(argument, argument) for argument in order.command]
    # Under an agent, since vLLM's engine outlives its server when that is killed.
    with (
        tempfile.TemporaryDirectory() as meeting,
        Stop(None, 0) as stop,
        tethered_agent(Path(meeting, "server"), "127.0.0.1", {}) as process,
    ):
        agent = Agent(Path(meeting), "server", replace(order, command=command), Path("/dev/stdout"))
        agent.process = process
        with suppress(Interrupted):
            while True:
                time.sleep(0.25)
                stop.check()
                agent.check()
