"""What each program of a run is given on machines with GPUs. Only the machine's own answers are replaced."""

import json
import os
import signal
import socket
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from megatron_alive import load_config
from megatron_alive.actor.control.rpc import RankConnections
from megatron_alive.actor.messages import RankInfo
from megatron_alive.base.errors import UserError
from megatron_alive.base.stop import Stop
from megatron_alive.config.variants import POLICY, resolve, served_model
from megatron_alive.driver import processes
from megatron_alive.driver.inputs import ModelInputs
from megatron_alive.driver.memory import TrainerMemory
from megatron_alive.launch import job, node
from megatron_alive.launch.cluster import Cluster
from megatron_alive.launch.submission import Submission
from megatron_alive.models.architecture import read_architecture
from megatron_alive.process.machine import visible_gpus
from megatron_alive.process.placement import decide_sharing, local_placement
from megatron_alive.records.folder import RunFolder
from megatron_alive.rollout.command import server_spec
from megatron_alive.rollout.servers import ServerPool
from tests.support import ranks
from tests.support.command import babble

pytestmark = pytest.mark.gpu_path


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Eight GPUs and 64 cores."""

    def set_up(gpus=8, addresses=None, name="127.0.1.1", default_route="", driver_works=True):
        addresses = {"lo": "127.0.0.1"} | ({"ib0": "10.1.0.5"} if addresses is None else addresses)
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nseq 0 {gpus - 1}\nexit {int(not driver_works)}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        (tmp_path / "route").write_text(
            "Iface Destination Gateway\n" + (default_route and f"{default_route} 00000000 0")
        )

        def resolve(_):
            if not name:
                raise socket.gaierror
            return name

        listed = {key: [SimpleNamespace(family=socket.AF_INET, address=value)] for key, value in addresses.items()}
        monkeypatch.setattr(psutil, "net_if_addrs", lambda: listed)
        monkeypatch.setattr(psutil, "net_if_stats", lambda: dict.fromkeys(addresses, SimpleNamespace(isup=True)))
        monkeypatch.setattr(socket, "gethostbyname", resolve)

    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(node, "ROUTES", tmp_path / "route")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    for variable in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"):
        monkeypatch.delenv(variable, raising=False)
    set_up()
    return set_up


@pytest.fixture
def agents(monkeypatch):
    """By name, the environment of each agent, in the order in which they would have been started."""
    started = {}

    @contextmanager
    def note(path, _host, environment):
        started[path.name] = environment
        yield None

    for module in (job, processes):
        monkeypatch.setattr(module, "local_agent", note)
    return started


@pytest.fixture
def orders(agents, tiny, tmp_path, monkeypatch):
    """Gives what the driver orders each agent to run."""
    monkeypatch.setattr(RankConnections, "accept_all", lambda *_, **__: None)
    monkeypatch.setattr(RankConnections, "call", lambda *_: [RankInfo(0, "", {}, 80 * 10**9, 1e15)])
    monkeypatch.setattr(ServerPool, "make_ready", lambda _: None)
    monkeypatch.setattr(TrainerMemory, "fit", lambda *_: None)
    monkeypatch.setattr(processes, "halt_all", lambda *_: None)

    def run(config, placement):
        model = resolve(config).models[0] if placement.of(POLICY, "trainer") else served_model("m", config.rollout)
        inputs = ModelInputs(model, tiny("qwen3"), read_architecture(tiny("qwen3")), context=256)
        with processes.running_policies(config, [inputs], placement, RunFolder(tmp_path), Stop()):
            return {path.stem: json.loads(path.read_text()) for path in tmp_path.glob(".meeting/*/*.order")}

    return run


@pytest.fixture
def drive(tmp_path, monkeypatch):
    """Runs the first node's part of a job whose nodes got all that they need."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ, SLURMD_NODENAME="n0"))

    def run(submission):
        for number in range(submission.placement.nodes):
            job.attempts_file(f"resources-{number}").write_text(json.dumps({"cores": 64, "memory": 10**13}))
        job._drive(submission)

    return run


def placed(config):
    return local_placement(resolve(config).models, config.rollout, visible_gpus())


def sharing_of(config, on_gpu):
    return decide_sharing(resolve(config).models, config.rollout, on_gpu)


def option(order, name):
    return order["command"][order["command"].index(name) + 1]


APART = "8x80gb", "rollout.colocate=false", "parallel.data=2", "rollout.tensor=1"


def test_eight_gpus_of_one_machine(machine, orders):
    config = load_config(*APART)
    given = orders(config, placed(config))
    gpus = {name: order["environment"]["CUDA_VISIBLE_DEVICES"] for name, order in given.items()}
    assert gpus == {"trainer-0": "0,1,2,3"} | {f"server-{n}": str(4 + n) for n in range(4)}
    trainer = given["trainer-0"]
    assert "--nproc-per-node=4" in trainer["command"] and "TORCHDYNAMO_DISABLE" not in trainer["environment"]
    assert trainer["environment"]["PYTORCH_ALLOC_CONF"] == "expandable_segments:True"
    assert trainer["environment"]["OMP_NUM_THREADS"] == "16"  # An offloaded Adam steps on these.
    assert json.loads(option(given["server-3"], "--weight-transfer-config")) == {"backend": "nccl"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tf32_is_off_whatever_the_image_sets(machine, orders, dtype):
    config = load_config("8x80gb", f"model.dtype={dtype}")
    given = orders(config, placed(config))
    trainer, server = (given[name]["environment"] for name in ("trainer-0", "server-0"))
    expected = {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0", "NVIDIA_TF32_OVERRIDE": None, "TRITON_F32_DEFAULT": None}
    if dtype == "float32":
        expected |= {"NVIDIA_TF32_OVERRIDE": "0", "TRITON_F32_DEFAULT": "ieee"}
    assert all({name: own.get(name) for name in expected} == expected for own in (trainer, server))


def test_on_one_gpu_the_server_starts_last_and_takes_turns_with_the_trainer(machine, orders, agents):
    machine(gpus=1)
    config = load_config("quickstart", "rollout.memory_share=null")
    server = orders(config, placed(config))["server-0"]
    assert list(agents) == ["trainer-0", "server-0"]
    assert (option(server, "--gpu-memory-utilization"), server["environment"]["CUDA_VISIBLE_DEVICES"]) == ("0.8", "0")
    assert "alive_ipc" in option(server, "--weight-transfer-config")
    with pytest.raises(UserError, match="two processes on one GPU"):
        placed(load_config("quickstart", "rollout.transport=nccl"))


def test_ranks_hold_servers_elsewhere_first_and_may_use_the_network(machine, orders, agents, monkeypatch):
    started_before_holding = []
    monkeypatch.setattr(ServerPool, "hold", lambda _: started_before_holding.append(list(agents)))
    config = load_config(*APART, "rollout.urls=[http://127.0.0.1:8000]")
    given = orders(config, placed(config))
    assert started_before_holding == [[]] and list(given) == ["trainer-0"]
    assert "NCCL_SOCKET_IFNAME" not in given["trainer-0"]["environment"]


def test_ranks_share_the_cores_with_servers_that_generate_meanwhile(machine, orders):
    config = load_config(*APART, "rollout.max_staleness=2")
    assert orders(config, placed(config))["trainer-0"]["environment"]["OMP_NUM_THREADS"] == "8"


def test_an_evaluations_servers_load_their_weights_on_gpus_of_their_own(machine, orders):
    config = load_config("model.path=m", "rollout.servers=4", "rollout.tensor=2")
    models = [served_model("m", config.rollout)]
    given = orders(config, local_placement(models, config.rollout, visible_gpus()))
    assert sorted(order["environment"]["CUDA_VISIBLE_DEVICES"] for order in given.values()) == [
        "0,1",
        "2,3",
        "4,5",
        "6,7",
    ]
    assert option(given["server-0"], "--load-format") == "auto"
    with pytest.raises(UserError, match="has 2 GPU"):
        local_placement(models, config.rollout, ["0", "1"])


@pytest.mark.parametrize(("job", "kept"), [(None, []), ("7-1-0", ["7-1-0/server-0.status"])])
def test_what_earlier_attempts_left_for_their_agents_is_removed(tmp_path, job, kept):
    for name in ("local", "7-0-0", "7-1-0"):
        (tmp_path / ".meeting" / name).mkdir(parents=True)
        (tmp_path / ".meeting" / name / "server-0.status").touch()
    with ExitStack() as stack:
        placement = replace(placed(load_config("quickstart")), job=job)
        processes.Agents(stack, placement, RunFolder(tmp_path), Stop())
        assert [f"{path.parent.name}/{path.name}" for path in tmp_path.glob(".meeting/*/*")] == kept


def test_vllm_is_told_of_a_sigmoid_router_that_config_json_does_not_name(tiny):
    config = load_config("quickstart")
    sharing = sharing_of(config, on_gpu=True)
    command = server_spec(config, sharing, tiny("glm4_moe"), 256, True).command
    overrides = json.loads(command[command.index("--hf-overrides") + 1])
    assert overrides == {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}


def test_vllms_own_cpu_build_needs_none_of_our_kernels(monkeypatch, tiny):
    monkeypatch.setattr("megatron_alive.rollout.cpu_kernels.version", lambda _: "0.35.0+cpu")
    config = load_config("quickstart")
    spec = server_spec(config, sharing_of(config, on_gpu=False), tiny("qwen3"), 256, True)
    assert "ALIVE_VLLM_CPU_KERNELS" not in spec.environment and "--enforce-eager" in spec.command


def test_only_the_gpus_that_cuda_shows_are_taken(machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2")
    assert visible_gpus() == ["5", "2"]
    machine(driver_works=False)
    assert visible_gpus() == []


def test_a_separate_run_on_four_nodes(machine, agents, orders, drive, tmp_path, monkeypatch):
    config = load_config("qwen3-30b-a3b-base-separate", "rollout.servers=8", "rollout.tensor=2", f"run.dir={tmp_path}")
    submission, by_node = Submission("training", config, Cluster(node_cache=str(tmp_path))), []
    for number in range(4):
        monkeypatch.setenv("SLURMD_NODENAME", f"n{number}")
        with job._agents(submission, number):
            by_node.append({name: environment["CUDA_VISIBLE_DEVICES"] for name, environment in agents.items()})
        assert {environment["GLOO_SOCKET_IFNAME"] for environment in agents.values()} == {"ib0"}
        assert all("NCCL_SOCKET_IFNAME" not in environment for environment in agents.values())
        assert number > 1 or agents[f"trainer-{number}"]["OMP_NUM_THREADS"] == "8"
        agents.clear()
    pairs = ["0,1", "2,3", "4,5", "6,7"]
    assert by_node == [
        {"trainer-0": ",".join(pairs)},
        {"trainer-1": ",".join(pairs)},
        {f"server-{n}": pair for n, pair in enumerate(pairs)},
        {f"server-{4 + n}": pair for n, pair in enumerate(pairs)},
    ]

    placements = []
    monkeypatch.setattr(job, "train", lambda _, placement: placements.append(placement))
    drive(submission)
    assert placements[0].host == "10.1.0.5"
    monkeypatch.setattr(
        "megatron_alive.actor.control.rpc.Listener", lambda *_, **__: SimpleNamespace(address=("", 0), close=int)
    )
    given = orders(config, placements[0])
    assert given.keys() == {name for names in by_node for name in names}
    assert {"--nnodes=2", "--nproc-per-node=8"} <= set(given["trainer-1"]["command"])
    assert option(given["server-7"], "--tensor-parallel-size") == "2"


def test_a_colocated_run_on_four_nodes_with_a_second_model_on_the_first(machine, orders, tmp_path, monkeypatch):
    config = load_config("qwen3-30b-a3b-base-colocated", "frozen-constructor", f"run.dir={tmp_path}")
    submission, started = Submission("training", config, Cluster(node_cache=str(tmp_path))), []

    def note(path, _host, environment):
        model = path.parent.parent.parent.relative_to(tmp_path).name
        started.append((str(number), model, path.name, environment["CUDA_VISIBLE_DEVICES"]))
        return ExitStack()

    monkeypatch.setattr(job, "local_agent", note)
    monkeypatch.setenv("SLURMD_NODENAME", "n")
    for number in range(submission.placement.nodes):
        with job._agents(submission, number):
            pass
    halves = "0,1,2,3", "4,5,6,7"
    assert set(started) == {
        *((str(n), "", f"trainer-{n}", ",".join(halves)) for n in range(4)),
        *((str(n // 2), "", f"server-{n}", halves[n % 2]) for n in range(8)),
        ("0", "constructor", "server-0", halves[0]),
    }

    config = load_config("qwen3-30b-a3b-base-1node")
    given = orders(config, placed(config))
    assert given["trainer-0"]["environment"]["PYTORCH_ALLOC_CONF"] == "expandable_segments:True"
    server = given["server-1"]
    assert "--enable-sleep-mode" in server["command"] and "alive_ipc" in option(server, "--weight-transfer-config")


def test_a_node_with_fewer_gpus_than_the_cluster_file_says(machine):
    machine(gpus=4)
    with pytest.raises(UserError, match=r"shows 4 GPU.*not 8"):
        node.own_processes(Submission("training", load_config("8x80gb"), Cluster()).placement, 0, {})


def test_a_node_without_gpus_shares_its_cores(machine):
    config = load_config("quickstart", "rollout.max_staleness=1")
    placement = Submission("training", config, Cluster(gpus_per_node=0, processes_per_node=2)).placement
    environments = [process.environment for process in node.own_processes(placement, 0, {})]
    assert [(own["OMP_NUM_THREADS"], own.get("CUDA_VISIBLE_DEVICES")) for own in environments] == [("32", None)] * 2


TWO = {"eth0": "192.168.0.5", "ib0": "10.1.0.5"}


@pytest.mark.parametrize(
    ("setting", "facts", "chosen"),
    [
        ("", {"addresses": TWO, "name": "10.1.0.5", "default_route": "eth0"}, "ib0"),
        ("", {"addresses": TWO, "default_route": "eth0"}, "eth0"),
        ("", {"name": ""}, "ib0"),
        ("", {"addresses": {}}, "lo"),
        ("ib0", {"addresses": TWO, "name": "192.168.0.5"}, "ib0"),
    ],
)
def test_the_address_that_other_nodes_are_given(machine, setting, facts, chosen):
    machine(**facts)
    assert node.network(Cluster(interface=setting), nodes=2) == (chosen, TWO.get(chosen, "127.0.0.1"))
    assert node.network(Cluster(interface=setting), nodes=1) == ("lo", "127.0.0.1")
    told = node.network_environment(Cluster(interface=setting), chosen)
    assert told.get("NCCL_SOCKET_IFNAME") == (chosen if setting or chosen == "lo" else None)


@pytest.mark.parametrize(
    ("setting", "cause"), [("", "resolves to 127.0.1.1"), ("lo", "cannot join"), ("ib9", "cannot")]
)
def test_loopback_is_refused_between_nodes(machine, setting, cause):
    machine(addresses=TWO)
    with pytest.raises(UserError, match=f"{cause}.*eth0, ib0"):
        node.network(Cluster(interface=setting), nodes=2)


def test_compile_caches_outlast_a_requeue(machine, agents, tmp_path, monkeypatch):
    cluster = Cluster(node_cache=str(tmp_path), environment={"VLLM_CACHE_ROOT": "/mine"})
    submission, folders = Submission("training", load_config("8x80gb"), cluster), set()
    monkeypatch.setenv("SLURMD_NODENAME", "n0")
    for attempt in "01":
        monkeypatch.setenv("SLURM_RESTART_COUNT", attempt)
        with job._agents(submission, 0):
            folders.add(folder := agents["server-0"]["TRITON_CACHE_DIR"])
            os.makedirs(f"{folder}/kernel-{attempt}")  # noqa: PTH103
    assert sorted(os.listdir(*folders)) == ["kernel-0", "kernel-1"]  # noqa: PTH208
    assert "VLLM_CACHE_ROOT" not in agents["server-0"]

    monkeypatch.setattr(os, "getuid", lambda: 54321)
    with pytest.raises(UserError, match="belongs to another user"):
        node.compile_caches(cluster)


def test_users_who_all_appear_as_root_in_their_containers_get_caches_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURMD_NODENAME", "n0")
    for user in ("1001", "1002"):
        monkeypatch.setenv("SLURM_JOB_UID", user)
        node.compile_caches(Cluster(node_cache=str(tmp_path)))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["megatron-alive-1001", "megatron-alive-1002"]


def test_an_evaluations_job_has_the_compile_caches_too(drive, tmp_path, monkeypatch):
    seen = {}
    monkeypatch.setattr(job, "evaluate", lambda _: seen.update(os.environ))
    drive(Submission("evaluation", load_config("8x80gb"), Cluster(node_cache=str(tmp_path))))
    assert seen["VLLM_CACHE_ROOT"].startswith(str(tmp_path))


@pytest.mark.parametrize(
    ("settings", "engine", "memory"),
    [((), "nccl", "0.85"), (("rollout.transport=files", "rollout.memory_share=0.3"), "alive_files", "0.3")],
)
def test_alive_serve_on_a_gpu(machine, alive, tiny, tmp_path, monkeypatch, settings, engine, memory):
    given = []

    @contextmanager
    def stop_at_the_order(path, _host, _environment):
        signal.raise_signal(signal.SIGTERM)
        yield None
        given.append(json.loads(path.with_suffix(".order").read_text()))

    monkeypatch.setattr("megatron_alive.standalone.serve.local_agent", stop_at_the_order)
    monkeypatch.setenv("ALIVE_KEY", "sixteen letters or more")
    assert alive("serve", *babble(tmp_path, tiny("qwen3")), *settings)[0] == 0
    assert json.loads(option(given[0], "--weight-transfer-config")) == {"backend": engine}
    assert option(given[0], "--gpu-memory-utilization") == memory


def test_the_tests_ranks_share_gpus_as_separate_hosts_only_if_there_are_too_few(monkeypatch):
    monkeypatch.setattr(ranks, "GPUS", 2)
    shared = [ranks._environment(rank, 4) for rank in range(4)]
    assert [own["LOCAL_RANK"] for own in shared] == ["0", "1", "0", "1"]
    assert len({own["NCCL_HOSTID"] for own in shared}) == 4
    assert "NCCL_HOSTID" not in ranks._environment(1, 2)


@pytest.mark.parametrize(("family", "has_routes"), [("qwen3_moe", True), ("qwen3", False)])
def test_only_an_moes_server_is_asked_for_its_routes(tiny, family, has_routes):
    config = load_config("model.path=m", "actor.replay_routing=sampler")
    command = server_spec(config, sharing_of(config, on_gpu=True), tiny(family), 256, False).command
    assert ("--enable-return-routed-experts" in command) is has_routes
