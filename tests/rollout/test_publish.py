"""The order and form of a weight update. Without GPUs NCCL cannot run, so its calls are held to their signatures."""

import json
from pathlib import Path
from unittest.mock import create_autospec

import httpx
import pytest
import torch
from safetensors.torch import load_file

from megatron_alive.errors import RunError
from megatron_alive.rollout import publish
from megatron_alive.rollout.request import Destination

TENSORS = {f"layer.{n}": torch.full((4, 4), float(n)) for n in range(5)}


@pytest.fixture
def send(monkeypatch, tmp_path):
    """Two stand-in servers, with 2 and 4 workers, which note what they are sent."""
    calls, client = [], httpx.Client

    def answer(request):
        body = json.loads(request.content or "{}")
        if path := body.get("update_info", {}).get("path"):
            body = {"names": list(load_file(path)), "waiting": len(list(Path(path).parent.iterdir()))}
        calls.append((request.url.port, request.url.path, body))
        return httpx.Response(200, json={"world_size": request.url.port})

    def run(transport, tensors=TENSORS):
        destination = Destination(("http://127.0.0.1:2", "http://127.0.0.1:4"), 0, transport, 128, tmp_path, 1)
        publisher = publish.Publisher(dict.fromkeys(TENSORS, (4, 4)), torch.device("cpu"))
        assert publisher.publish(iter(tensors.items()), destination, "7") == {}

    monkeypatch.setattr(httpx, "Client", lambda **_: client(transport=httpx.MockTransport(answer)))
    run.calls = calls
    return run


def test_weights_go_in_bounded_buckets_one_at_a_time_while_the_server_is_paused(send):
    send("files")
    own = [(route, body) for port, route, body in send.calls if port == 2]
    assert [route for route, _ in own] == [
        "/init_weight_transfer_engine", "/pause", "/start_weight_update", *["/update_weights"] * 3,
        "/finish_weight_update", "/resume",
    ]  # fmt: skip
    assert [(len(body["names"]), body["waiting"]) for _, body in own[3:6]] == [(2, 1), (2, 1), (1, 1)]


def test_a_stream_that_lacks_a_tensor_is_never_finished(send):
    with pytest.raises(RunError, match=r"lacks 1 tensors, such as layer\.4"):
        send("files", dict(list(TENSORS.items())[:4]))
    assert "/finish_weight_update" not in {route for _, route, _ in send.calls}


@pytest.mark.slow
def test_the_nccl_calls_and_messages_are_those_of_torch_and_vllm(send, monkeypatch):
    from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine as Engine

    nccl = create_autospec(torch.cuda.nccl)
    nccl.unique_id.return_value = bytes(range(128))
    monkeypatch.setattr(publish, "nccl", nccl)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    send("nccl")

    joins = {port: Engine.init_info_cls(**body["init_info"]) for port, _, body in send.calls if "init_info" in body}
    assert {port: (join.rank_offset, join.world_size) for port, join in joins.items()} == {2: (1, 7), 4: (3, 7)}
    assert joins[2].nccl_unique_id_bytes == bytes(range(128))
    nccl.init_rank.assert_called_once_with(7, bytes(range(128)), 0)
    updates = [
        Engine.update_info_cls(**b["update_info"]) for port, _, b in send.calls if port == 4 and "update_info" in b
    ]
    announced = [name for update in updates for name in update.names]
    assert announced == list(TENSORS)
    assert all(
        call.args[0][0] is TENSORS[name] for call, name in zip(nccl.broadcast.call_args_list, announced, strict=True)
    )
