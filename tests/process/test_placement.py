from dataclasses import replace

import pytest

from megatron_alive import load_config
from megatron_alive.base.errors import UserError
from megatron_alive.config.variants import resolve
from megatron_alive.process.placement import cluster_placement, local_placement

pytestmark = pytest.mark.gpu_path
URLS = "urls=[http://127.0.0.1:8000]"


def on_machine(gpus, *settings, trains=True):
    config = load_config(*settings)
    models = [model if trains else replace(model, ranks=0) for model in resolve(config).models]
    return local_placement(models, config.rollout, list("abcdefgh"[:gpus]))


def gpus_of(count, *settings, trains=True):
    placement = on_machine(count, *settings, trains=trains)
    return [own.environment["CUDA_VISIBLE_DEVICES"] for own in placement.processes], placement.sharing.transport


def nodes_of(slots, *settings, on_gpu=True):
    """Returns each node's slots, by the name of the process that takes them."""
    config = load_config(*settings)
    placement = cluster_placement(resolve(config).models, config.rollout, slots, on_gpu)
    nodes = map(placement.on_node, range(placement.nodes))
    return [{f"{own.model} {own.name}".strip(): list(own.slots) for own in node} for node in nodes]


def test_one_machines_gpus_are_split():
    apart = "8x80gb", "rollout.colocate=false", "parallel.data=2", "rollout.servers=2"
    assert gpus_of(8, *apart) == (["a,b,c,d", "e,f", "g,h"], "nccl")
    with pytest.raises(UserError, match=r"has 4 GPU.*needs 4.*servers 4"):
        gpus_of(4, *apart)


def test_on_one_gpu_everything_takes_turns_unless_the_servers_are_elsewhere():
    assert gpus_of(1, "quickstart") == (["a", "a"], "ipc")
    assert gpus_of(1, "quickstart", "decoupled-constructor") == (["a"] * 4, "ipc")
    assert gpus_of(1, "quickstart", f"rollout.{URLS}", "rollout.max_staleness=1") == (["a"], "nccl")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [(["rollout.max_staleness=1"], "Set it to 0"), (["frozen-constructor", f"rollout.{URLS}"], "Clear rollout.urls")],
)
def test_one_gpu_refuses_what_cannot_take_turns(settings, cause):
    with pytest.raises(UserError, match=f"this machine's one GPU, but .*{cause}.*, or use more GPUs"):
        on_machine(1, "quickstart", *settings)


def test_servers_without_a_trainer_start_from_the_first_gpu_and_take_no_turns():
    assert gpus_of(8, "qwen3-30b-a3b-base-1node", trains=False) == (["a,b,c,d", "e,f,g,h"], "nccl")
    with pytest.raises(UserError, match=r"has 4 GPU\(s\), but rollout.servers × tensor is 8"):
        gpus_of(4, "qwen3-30b-a3b-base-1node", trains=False)
    with pytest.raises(UserError, match=r"tensor is 2. Lower rollout.tensor"):
        gpus_of(1, "qwen3-4b", "rollout.servers=1", trains=False)


def test_without_gpus_the_sides_take_turns_at_the_cores_unless_they_overlap(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(12))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def threads(*settings):
        placement = on_machine(0, "quickstart", "parallel.data=2", *settings)
        return [own.environment["OMP_NUM_THREADS"] for own in placement.processes]

    assert (threads(), threads("rollout.max_staleness=1")) == (["6", "12"], ["4", "4"])
    with pytest.raises(UserError, match="is nccl, but there is no GPU"):
        threads("rollout.transport=nccl")


def test_the_separate_run_takes_two_trainer_nodes_and_two_server_nodes():
    nodes = nodes_of(8, "qwen3-30b-a3b-base-separate")
    assert nodes[:2] == [{"trainer-0": list(range(8))}, {"trainer-1": list(range(8))}]
    assert [len(node) for node in nodes[2:]] == [2, 2] and nodes[3]["server-3"] == [4, 5, 6, 7]


def test_a_second_model_takes_the_rest_of_a_node_if_it_all_fits_there():
    settings = "quickstart", "decoupled-constructor"
    first = {"trainer-0": [0], "server-0": [1]}
    assert gpus_of(4, *settings) == (["a", "b", "c", "d"], "nccl")
    assert nodes_of(4, *settings) == [first | {"constructor trainer-0": [2], "constructor server-0": [3]}]
    assert nodes_of(3, *settings) == [first, {"constructor trainer-0": [0], "constructor server-0": [1]}]
    assert nodes_of(2, "quickstart", "frozen-constructor") == [first, {"constructor server-0": [0]}]


def test_a_server_never_straddles_nodes():
    settings = "quickstart", "parallel.data=3", "rollout.servers=2", "rollout.tensor=4"
    assert nodes_of(8, *settings) == [{"trainer-0": [0, 1, 2], "server-0": [3, 4, 5, 6]}, {"server-1": [0, 1, 2, 3]}]
    with pytest.raises(UserError, match=r"do not fill whole nodes.*gpus_per_node is 2.*\n.*stays on one node"):
        nodes_of(2, *settings)
    with pytest.raises(UserError, match="processes_per_node is 2"):
        nodes_of(2, *settings, on_gpu=False)


def test_colocated_servers_and_a_second_model_take_the_trainers_gpus():
    first = ["a,b,c,d,e,f,g,h", "a,b,c,d", "e,f,g,h"]
    assert gpus_of(8, "qwen3-30b-a3b-base-1node") == (first, "ipc")
    assert gpus_of(1, "1x80gb", "rollout.transport=files") == (["a", "a"], "files")
    both = "qwen3-30b-a3b-base-1node", "decoupled-constructor"
    assert gpus_of(8, *both) == (first + first[:2], "ipc")
    assert on_machine(8, *both).sharing.server_memory == 0.4
    with pytest.raises(UserError, match="Lower those, or use"):
        gpus_of(4, "qwen3-30b-a3b-base-1node")


def test_a_colocated_server_needs_a_rank_on_its_node_unless_it_gets_files():
    settings = "model.path=x", "rollout.colocate=true", "parallel.data=12", "rollout.tensor=4"
    with pytest.raises(UserError, match="the servers take more nodes than the trainer"):
        nodes_of(6, *settings, "rollout.servers=3")
    assert len(nodes_of(6, *settings, "rollout.servers=2")) == 2
    assert len(nodes_of(6, *settings, "rollout.servers=3", "rollout.transport=files")) == 3


def test_a_run_that_generates_nothing_has_nobody_to_take_turns_with():
    assert not on_machine(8, "qwen3-30b-a3b-base-1node", "sft", "eval.heldout_documents=0").sharing.colocated


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["rollout.max_staleness=1"], "generate during the update"),
        ([f"rollout.{URLS}"], "servers that it starts"),
        (["frozen-constructor", f"constructor.{URLS}"], "servers that it starts"),
        (["rollout.transport=nccl"], "two processes on one GPU"),
        (["parallel.data=1"], "the servers take 8 GPUs .* the trainer only 4"),
        (["frozen-constructor", "rollout.memory_share=0.6"], "awake at once"),
    ],
)
def test_what_cannot_take_turns_is_refused(settings, cause):
    with pytest.raises(UserError, match=f"rollout.colocate is true, but .*{cause}"):
        on_machine(8, "qwen3-30b-a3b-base-1node", *settings)
