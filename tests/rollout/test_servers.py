"""How a pool restarts its servers. Real agents run a program that only answers for its health."""

import sys
from contextlib import ExitStack, closing

import psutil
import pytest

from megatron_alive import load_config
from megatron_alive.base.errors import ServerError
from megatron_alive.base.key import run_key
from megatron_alive.base.stop import Stop
from megatron_alive.config.variants import resolve
from megatron_alive.process.agent import HOST, PORT, Agent, ProcessSpec, local_agent
from megatron_alive.process.placement import decide_sharing
from megatron_alive.rollout.servers import ServerPool


@pytest.fixture
def pool_and_agents(tmp_path):
    run_key()
    (tmp_path / "health").touch()
    server = [sys.executable, "-m", "http.server", PORT, "--bind", HOST, "--directory", str(tmp_path)]
    spec = ProcessSpec(["env", "--default-signal", *server])  # An agent's children start by ignoring SIGTERM.
    config = load_config("model.path=x", "rollout.colocate=true")
    with ExitStack() as stack:
        agents = [Agent(tmp_path, name, spec, tmp_path / f"{name}.log") for name in ("server-0", "server-1")]
        for number, agent in enumerate(agents):
            agent.process = stack.enter_context(local_agent(tmp_path / f"server-{number}", "127.0.0.1", {}))
        sharing = decide_sharing(resolve(config).models, config.rollout, on_gpu=False)
        pool = stack.enter_context(closing(ServerPool(config.rollout, agents, [], sharing, tmp_path, Stop())))
        pool.make_ready()
        yield pool, agents


def kill_its_server(agent):
    (server,) = [child for child in psutil.Process(agent.process.pid).children() if "http.server" in child.cmdline()]
    server.kill()
    server.wait(10)


def test_a_server_that_dies_while_another_restarts_is_restarted_next(pool_and_agents, monkeypatch):
    pool, (first, second) = pool_and_agents
    restart, second_url = first.restart, second.url
    monkeypatch.setattr(first, "restart", lambda: (restart(), kill_its_server(second)))
    kill_its_server(first)
    pool.make_ready()
    assert list(pool.roster.lost) == [second_url]
    pool.make_ready()
    assert pool.destination().urls == (first.url, second.url)


def test_a_dead_agent_at_a_change_of_turns_is_a_servers_fault_so_that_the_run_saves(pool_and_agents):
    pool, (first, _) = pool_and_agents
    pool.mark_lost({first.url: "it does not answer"})
    first.process.kill()
    first.process.wait()
    with pytest.raises(ServerError, match="The agent that ran the server-0"):
        pool.sleep(keep_weights=False)
