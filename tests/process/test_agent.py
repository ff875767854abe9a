"""The agent, with shell commands in place of a server."""

import socket
from contextlib import ExitStack, suppress

import psutil
import pytest

from megatron_alive.base.errors import MustRestart, RunError
from megatron_alive.base.stop import Stop
from megatron_alive.driver.processes import Agents
from megatron_alive.process.agent import Agent, ProcessSpec, local_agent
from megatron_alive.process.placement import Placement, Process, Sharing
from megatron_alive.records.folder import RunFolder
from tests.support.command import wait_for


@pytest.fixture
def start(tmp_path):
    with local_agent(tmp_path / "server", "127.0.0.1", {}) as process:

        def start(script):
            agent = Agent(tmp_path, "server", ProcessSpec(["sh", "-c", script]), tmp_path / "server.log")
            agent.process = process
            wait_for(lambda: agent.url)
            return agent

        yield start


def test_nothing_outlives_an_agent_that_is_killed_and_no_old_line_is_blamed(start):
    agent = start("echo 'ValueError: long since dealt with'; sleep 600 & echo started; sleep 600")
    wait_for(lambda: "started" in agent.log.read_text())
    descendants = psutil.Process(agent.process.pid).children(recursive=True)
    agent.process.kill()
    agent.process.wait()
    _, alive = psutil.wait_procs(descendants, timeout=30)
    assert len(descendants) > 2 and not alive
    with pytest.raises(RunError, match=r"^The agent that ran the server was killed by signal 9") as caught:
        agent.check()
    assert "ValueError" not in str(caught.value)


def test_an_earlier_attempts_error_is_not_blamed_for_a_later_end(start, tmp_path):
    (tmp_path / "server.log").write_text("ValueError: old\n")
    agent = start("echo 'OSError: new'; exit 3")
    with pytest.raises(RunError, match="status 3: OSError: new"):
        wait_for(agent.check)


def test_a_servers_port_is_kept_for_it_while_it_starts(start):
    address = "127.0.0.1", int(start("sleep 600").url.rpartition(":")[2])
    with socket.socket() as stranger, pytest.raises(OSError, match="in use"):
        stranger.bind(address)
    socket.create_server(address).close()  # with SO_REUSEADDR, as vLLM binds


@pytest.mark.gpu_path
def test_a_nodes_agent_serves_one_start_after_another_and_each_finds_the_last_one_gone(tmp_path):
    processes = (Process("", "trainer", number=0, node=0, slots=range(1)),)
    placement, folder = Placement(Sharing(False, "files", 0.85), processes, job="7-0-0"), RunFolder(tmp_path)

    def run(error):
        with suppress(RunError), ExitStack() as stack:
            spec = ProcessSpec(["env", "--default-signal=TERM", "sleep", "600"])
            (agent,) = Agents(stack, placement, folder, Stop()).start(spec, processes)
            wait_for(lambda: agent.url)
            (started,) = [child for child in psutil.Process(node.pid).children() if child.name() != "sh"]
            if error:
                raise error
        return started

    with local_agent(folder.meeting(placement.job) / "trainer-0", placement.host, {}) as node:
        assert not run(MustRestart()).is_running()
        last = run(RunError())  # The job ends, and does not wait.
        wait_for(lambda: not last.is_running())
        assert not run(None).is_running()
