"""Starts a run's ranks and servers, and stops them however the run ends."""

import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from uuid import uuid4

from megatron_alive.actor.command import torchrun_spec
from megatron_alive.actor.group import RankGroup
from megatron_alive.actor.rpc import RankConnections
from megatron_alive.actor.settings import actor_settings
from megatron_alive.base.errors import MustRestart, OutOfMemory, RankError, RunError
from megatron_alive.base.key import run_key
from megatron_alive.base.stop import Stop
from megatron_alive.driver.actor import Actor
from megatron_alive.driver.inputs import ModelInputs
from megatron_alive.driver.memory import TrainerMemory
from megatron_alive.driver.policies import Policies
from megatron_alive.driver.policy import Policy
from megatron_alive.driver.turns import NoTurns, TakingTurns
from megatron_alive.process.agent import Agent, ProcessSpec, halt_all, local_agent
from megatron_alive.process.machine import Environment
from megatron_alive.process.placement import Placement
from megatron_alive.records.folder import RunFolder
from megatron_alive.rollout.command import server_spec
from megatron_alive.rollout.servers import ServerPool


@contextmanager
def running_policies(
    models: Sequence[ModelInputs],
    placement: Placement,
    folder: RunFolder,
    stop: Stop,
    max_logprob_gap: float = math.inf,
) -> Iterator[Policies]:
    """Yields once the ranks have loaded their models. The servers may still be starting then."""
    run_key()  # The processes inherit it.
    with ExitStack() as stack:
        policies = []
        for inputs in models:
            agents = Agents(stack, placement, folder.of_model(inputs.model.name), stop)
            policies.append(_start_policy(inputs, placement, agents, stack, stop))
        sharing = placement.sharing
        turns = TakingTurns(policies, sharing.server_memory) if sharing.colocated else NoTurns(policies)
        together = Policies(policies, turns, max_logprob_gap)
        together.fit_memory()
        yield together


class Agents:
    """The agents that run one model's processes. They end when `stack` is closed."""

    def __init__(self, stack: ExitStack, placement: Placement, folder: RunFolder, stop: Stop) -> None:
        self._stack = stack
        self._placement = placement
        self.folder = folder
        self._logs = folder.logs
        self._stop = stop
        self._started: list[Agent] = []
        self.meeting = folder.meeting(placement.job)

        for earlier in self.meeting.parent.glob("*"):
            # On Slurm the other nodes' agents may be waiting in this job's folder already.
            if earlier != self.meeting or not placement.job:
                shutil.rmtree(earlier, ignore_errors=True)
        self._logs.mkdir(parents=True, exist_ok=True)
        self.meeting.mkdir(mode=0o700, parents=True, exist_ok=True)
        stack.callback(shutil.rmtree, self.meeting.parent, ignore_errors=True)
        if placement.job:
            stack.push(self._free_the_nodes)

    def start(self, kind: str, spec: ProcessSpec, environments: Sequence[Environment]) -> list[Agent]:
        """Starts the process once in each of the environments."""
        agents = []
        for number, environment in enumerate(environments):
            name = f"{kind}-{number}"
            own_spec = replace(spec, environment=spec.environment | environment)
            agent = Agent(self.meeting, name, own_spec, self._logs / f"{name}.log")
            if not self._placement.job:  # On Slurm each node has started its own.
                agent.process = self._stack.enter_context(local_agent(self.meeting / name, self._placement.host, {}))
            agents.append(agent)
        self._started += agents
        return agents

    def check(self) -> None:
        """Raises if the run should stop, or any of the processes has ended."""
        self._stop.check()
        for agent in self._started:
            agent.check()

    def _free_the_nodes(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        """Waits until the processes have left their GPUs, if the job may go on to start others on them."""
        if error is None or isinstance(error, OutOfMemory | MustRestart):
            with suppress(RunError):  # A node that is down matters only to what starts next, which will say so.
                halt_all(self._started, RunError)


def _start_policy(inputs: ModelInputs, placement: Placement, agents: Agents, stack: ExitStack, stop: Stop) -> Policy:
    config = inputs.model.config
    # vLLM sizes its cache by how far free memory falls while it starts, so on a shared GPU it must start alone.
    starts_alone = placement.sharing.shared_gpus
    servers = None
    if not starts_alone or inputs.model.given_urls:
        servers = stack.enter_context(closing(_start_servers(inputs, placement, agents, stop)))
    actor = memory = None
    if inputs.model.trains:
        if servers and inputs.model.given_urls:  # Before the ranks take their GPUs.
            servers.make_ready()
            servers.hold()
        ranks = stack.enter_context(running_ranks(inputs, placement, agents, stop))
        memory = TrainerMemory(ranks, config, inputs.architecture, placement.sharing, agents.folder)
        stack.enter_context(memory.learning_from_running_out())
        profiles = {step: agents.folder.profile_folder(step) for step in config.run.profile_steps}
        actor = Actor(ranks, config.objective, config.optimizer, config.run.steps, profiles)
        if placement.sharing.colocated:
            ranks.offload(keep_weights=False)
    if servers is None:
        servers = _start_servers(inputs, placement, agents, stop)
        servers.make_ready()
    policy = Policy(inputs, actor, servers, memory)
    if placement.sharing.colocated:  # The GPUs are empty again, for a second model or a resume.
        policy.put_servers_to_sleep()
    return policy


def _start_servers(inputs: ModelInputs, placement: Placement, agents: Agents, stop: Stop) -> ServerPool:
    model, sharing = inputs.model, placement.sharing
    rollout = model.config.rollout
    started = []
    if model.servers:
        spec = server_spec(model.config, sharing, inputs.folder, inputs.context, loads_weights=not model.trains)
        started = agents.start("server", spec, placement.models[model.name].servers)
    return ServerPool(rollout, started, model.given_urls, sharing, agents.meeting, stop)


@contextmanager
def running_ranks(inputs: ModelInputs, placement: Placement, agents: Agents, stop: Stop) -> Iterator[RankGroup]:
    """Starts a torchrun on each of the model's nodes, and waits until their ranks have loaded the model."""
    model = inputs.model
    nodes = placement.models[model.name].trainers
    with closing(RankConnections(placement.host, model.ranks, model.config.actor.timeout_seconds, stop)) as connections:
        # New names for each start, or a network file system could serve an earlier one's files from its cache.
        rendezvous, store = (agents.meeting / f"{name}-{uuid4().hex}" for name in ("torchrun", "ranks"))
        settings = actor_settings(model.config)
        spec = torchrun_spec(settings, len(nodes), placement.sharing, rendezvous, connections.address)
        torchruns = agents.start("trainer", spec, nodes)

        def check_torchruns() -> None:
            for agent in torchruns:
                agent.check(RankError)

        connections.accept_all(check_start=agents.check, check_alive=check_torchruns)
        yield RankGroup(connections, settings, inputs.architecture, inputs.folder, store)
