import pytest

from megatron_alive import load_config
from megatron_alive.base.errors import UserError
from megatron_alive.config.run_models import POLICY
from megatron_alive.launch.cluster import Cluster, place
from megatron_alive.process.placement import Node, local_placement

pytestmark = pytest.mark.gpu_path


def gpus_of(recipe, count, *settings):
    config = load_config(recipe, *settings)
    placement = local_placement(config, list("abcdefgh"[:count]))
    own = placement.models[POLICY]
    return [
        environment["CUDA_VISIBLE_DEVICES"] for environment in own.trainers + own.servers
    ], placement.sharing.transport


def test_one_machines_gpus_are_split_or_shared():
    assert gpus_of("8x80gb", 8, "rollout.servers=2", "rollout.tensor=2") == (["a,b,c,d", "e,f", "g,h"], "nccl")
    assert gpus_of("quickstart", 1) == (["a", "a"], "files")
    with pytest.raises(UserError, match=r"has 4 GPU.*needs 4.*servers 4"):
        gpus_of("8x80gb", 4)


def test_the_headline_run_takes_two_trainer_nodes_and_two_server_nodes():
    nodes = place(load_config("qwen3-30b-a3b-base"), Cluster())
    assert [(len(node.trainer), len(node.servers)) for node in nodes] == [(8, 0), (8, 0), (0, 4), (0, 4)]
    assert nodes[3].servers[7] == [6, 7]


def test_a_second_model_gets_gpus_or_nodes_of_its_own():
    config = load_config("quickstart", "decoupled-constructor")
    second = local_placement(config, list("abcd")).models["constructor"]
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in second.trainers + second.servers] == ["c", "d"]
    assert place(config, Cluster()) == [Node([0], {0: [1]}), Node([0], {0: [1]}, "constructor")]
    assert place(load_config("quickstart", "frozen-constructor"), Cluster())[1] == Node([], {0: [0]}, "constructor")


def test_a_server_never_straddles_nodes():
    config = load_config("quickstart", "parallel.data=3", "rollout.servers=2", "rollout.tensor=4")
    assert place(config, Cluster()) == [Node([0, 1, 2], {0: [3, 4, 5, 6]}), Node([], {1: [0, 1, 2, 3]})]
    with pytest.raises(UserError, match=r"do not fill whole nodes.*\n.*stays on one node"):
        place(config, Cluster(gpus_per_node=2))


def test_colocated_servers_and_a_second_model_take_the_trainers_gpus():
    assert gpus_of("qwen3-30b-a3b-base-1node", 8) == (["a,b,c,d,e,f,g,h", "a,b,c,d", "e,f,g,h"], "ipc")
    assert gpus_of("1x80gb", 1, "rollout.colocate=true", "rollout.transport=files") == (["a", "a"], "files")
    placement = local_placement(load_config("qwen3-30b-a3b-base-1node", "decoupled-constructor"), list("abcdefgh"))
    second = placement.models["constructor"]
    assert [own["CUDA_VISIBLE_DEVICES"] for own in second.trainers + second.servers] == ["a,b,c,d,e,f,g,h", "a,b,c,d"]
    assert placement.sharing.server_memory == 0.4
    with pytest.raises(UserError, match="Lower those, or use"):
        gpus_of("qwen3-30b-a3b-base-1node", 4)


def test_a_run_that_generates_nothing_has_nobody_to_take_turns_with():
    assert not local_placement(
        load_config("qwen3-30b-a3b-base-1node", "sft", "eval.heldout_documents=0"), list("abcdefgh")
    ).sharing.colocated


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["rollout.max_staleness=1"], "generate during the update"),
        (["rollout.urls=[http://127.0.0.1:8000]"], "servers that it starts"),
        (["frozen-constructor", "constructor.urls=[http://127.0.0.1:8000]"], "servers that it starts"),
        (["rollout.transport=nccl"], "two processes on one GPU"),
        (["parallel.data=1"], "the servers take 8 GPUs .* the trainer only 4"),
        (["frozen-constructor", "rollout.memory_share=0.6"], "awake at once"),
    ],
)
def test_what_cannot_take_turns_is_refused(settings, cause):
    with pytest.raises(UserError, match=f"rollout.colocate is true, but .*{cause}"):
        gpus_of("qwen3-30b-a3b-base-1node", 8, *settings)
