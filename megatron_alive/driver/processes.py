"""Starts a run's ranks and servers, and stops them however the run ends."""

import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from uuid import uuid4

from megatron_alive.actor.control.command import torchrun_spec
from megatron_alive.actor.control.group import RankGroup
from megatron_alive.actor.control.rpc import RankConnections
from megatron_alive.actor.settings import ActorSettings, actor_settings
from megatron_alive.base.errors import MustRestart, OutOfMemory, RankError, RunError
from megatron_alive.base.key import run_key
from megatron_alive.base.stop import Stop
from megatron_alive.config.schema import Config
from megatron_alive.config.variants import resolve
from megatron_alive.driver.actor import Actor
from megatron_alive.driver.colocation import ColocatedPolicies, put_servers_to_sleep
from megatron_alive.driver.inputs import ModelInputs
from megatron_alive.driver.memory import TrainerMemory
from megatron_alive.driver.policies import Policies, Policy
from megatron_alive.driver.servable import servable_folder
from megatron_alive.plan.run import trainer_setup
from megatron_alive.process.agent import Agent, ProcessSpec, halt_all, local_agent
from megatron_alive.process.placement import Placement, Process
from megatron_alive.records.folder import RunFolder
from megatron_alive.records.usage import counting_usage
from megatron_alive.rollout.command import check_given_servers, server_spec
from megatron_alive.rollout.servers import ServerPool


@contextmanager
def running_policies(
    config: Config, models: Sequence[ModelInputs], placement: Placement, folder: RunFolder, stop: Stop
) -> Iterator[Policies]:
    """Yields once the ranks have loaded their models. The servers may still be starting then."""
    run_key()  # The processes inherit it.
    sharing, phases = placement.sharing, resolve(config).phases
    # A replay's recorded log-probabilities may be any model's.
    max_logprob_gap = config.rollout.max_logprob_gap if config.generates else math.inf
    with counting_usage(folder, placement), ExitStack() as stack:
        started = [
            _start_policy(config, inputs, Agents(stack, placement, folder.of_model(inputs.model.name), stop))
            for inputs in models
        ]
        if sharing.colocated:
            policies: Policies = ColocatedPolicies(started, sharing.server_memory, phases, max_logprob_gap)
        else:
            policies = Policies(started, phases, max_logprob_gap)
        in_turns = [inputs.model for inputs in models] if sharing.colocated else []
        for policy in started:
            if policy.memory and policy.memory.is_automatic:
                policies.take_turn(policy)
                policy.memory.fit(in_turns)
        yield policies


class Agents:
    """The agents that run one model's processes. They end when `stack` is closed."""

    def __init__(self, stack: ExitStack, placement: Placement, folder: RunFolder, stop: Stop) -> None:
        self.stack = stack
        self.placement = placement
        self.folder = folder
        self.stop = stop
        self._started: list[Agent] = []
        self.meeting = folder.meeting(placement.job)

        for earlier in self.meeting.parent.glob("*"):
            # On Slurm the other nodes' agents may be waiting in this job's folder already.
            if earlier != self.meeting or not placement.job:
                shutil.rmtree(earlier, ignore_errors=True)
        self.folder.logs.mkdir(parents=True, exist_ok=True)
        self.meeting.mkdir(mode=0o700, parents=True, exist_ok=True)
        stack.callback(shutil.rmtree, self.meeting.parent, ignore_errors=True)
        if placement.job:
            stack.push(self._free_the_nodes)

    def start(self, spec: ProcessSpec, processes: Sequence[Process]) -> list[Agent]:
        """Starts the same command for each of the processes."""
        agents = []
        for process in processes:
            name = process.name
            own_spec = replace(spec, environment=spec.environment | process.environment)
            agent = Agent(self.meeting, name, own_spec, self.folder.logs / f"{name}.log")
            if not self.placement.job:  # On Slurm each node has started its own.
                agent.process = self.stack.enter_context(local_agent(self.meeting / name, self.placement.host, {}))
            agents.append(agent)
        self._started += agents
        return agents

    def check(self) -> None:
        """Raises if the run should stop, or any of the processes has ended."""
        self.stop.check()
        for agent in self._started:
            agent.check()

    def _free_the_nodes(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        """Waits until the processes have left their GPUs, if the job may go on to start others on them."""
        if error is None or isinstance(error, OutOfMemory | MustRestart):
            with suppress(RunError):  # A node that is down matters only to what starts next, which will say so.
                halt_all(self._started, RunError)


def _start_policy(config: Config, inputs: ModelInputs, agents: Agents) -> Policy:
    model, sharing, stack = inputs.model, agents.placement.sharing, agents.stack

    def start_servers() -> ServerPool:
        started = []
        if model.servers:
            loads_weights = not model.trains
            folder = servable_folder(inputs, loads_weights, agents.meeting)
            spec = server_spec(config, sharing, folder, inputs.context, loads_weights)
            started = agents.start(spec, agents.placement.of(model.name, "server"))
        pool = ServerPool(config.rollout, started, model.given_urls, sharing, agents.meeting, agents.stop)
        return stack.enter_context(closing(pool))

    def start_actor() -> tuple[Actor, TrainerMemory]:
        settings = actor_settings(config, model.terms)
        ranks = stack.enter_context(running_ranks(settings, inputs, agents, config.actor.timeout_seconds))
        setup = replace(trainer_setup(config, inputs.architecture), actor=settings)
        memory = TrainerMemory(ranks, setup, model.path, sharing, agents.folder)
        stack.enter_context(memory.learning_from_running_out())
        profiles = {step: agents.folder.profile_folder(step) for step in config.run.profile_steps}
        objective = config.objective.model_copy(update={"importance_weights": config.always_weighs_importance})
        return Actor(ranks, objective, config.optimizer, config.run.steps, profiles), memory

    if sharing.colocated:  # vLLM sizes its cache by how far free memory falls while it starts, so it must start alone.
        actor, memory = start_actor() if model.trains else (None, None)
        if actor:
            actor.ranks.offload(keep_weights=False)
        policy = Policy(inputs, actor, start_servers(), memory)
        policy.servers.make_ready()
        put_servers_to_sleep(policy)  # The GPUs are empty again, for a second model or a resume.
        return policy
    servers = start_servers()
    if not model.trains:
        return Policy(inputs, None, servers)
    if model.given_urls:  # Before the ranks take their GPUs.
        servers.make_ready()
        servers.hold()
        check_given_servers(config, servers.urls)
    actor, memory = start_actor()
    return Policy(inputs, actor, servers, memory)


@contextmanager
def running_ranks(settings: ActorSettings, inputs: ModelInputs, agents: Agents, timeout: float) -> Iterator[RankGroup]:
    """Starts a torchrun on each of the model's nodes, and waits until their ranks have loaded the model."""
    placement = agents.placement
    nodes = placement.of(inputs.model.name, "trainer")
    with closing(RankConnections(placement.host, inputs.model.ranks, timeout, agents.stop)) as connections:
        # New names for each start, or a network file system could serve an earlier one's files from its cache.
        rendezvous, store = (agents.meeting / f"{name}-{uuid4().hex}" for name in ("torchrun", "ranks"))
        spec = torchrun_spec(settings, len(nodes), placement.sharing, rendezvous, connections.address)
        torchruns = agents.start(spec, nodes)

        def check_torchruns() -> None:
            for agent in torchruns:
                agent.check(RankError)

        connections.accept_all(check_start=agents.check, check_alive=check_torchruns)
        yield RankGroup(connections, settings, inputs.architecture, inputs.folder, store)
