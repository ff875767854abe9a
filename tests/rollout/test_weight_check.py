"""The check of the servers' weights. Each real server has read the very weights that it is sent from the disk."""

import asyncio
import math
import os
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import torch

from megatron_alive import load_config
from megatron_alive.base.errors import RunError, ServerError
from megatron_alive.base.key import authorization
from megatron_alive.checkpoint.formats import open_weights
from megatron_alive.config.variants import served_model
from megatron_alive.driver.inputs import ModelInputs
from megatron_alive.models.architecture import read_architecture
from megatron_alive.models.table import served_shapes
from megatron_alive.models.tensors import buckets, read_stacks, served_tensors
from megatron_alive.rollout.publish import Publisher
from megatron_alive.rollout.vllm_plugin import checksums
from megatron_alive.rollout.weight_check import wrong_weights
from tests.rollout.test_families import LATENT
from tests.support.models import stored_tensors
from tests.support.releases import rewritten
from tools.bench.ours import started

EXPERTS = "model.layers.1.mlp.experts"


def test_a_checksum_of_the_largest_bytes_does_not_overflow():
    lowest = torch.full((2 * checksums.PIECE + 1,), -0x81, dtype=torch.int16).view(torch.bfloat16)
    assert checksums.checksum(lowest) == len(lowest) * (0xFF + 0x7F)
    lowest[checksums.PIECE + 5] = -math.nan
    assert checksums.checksum(lowest) is None


def test_a_checksum_adds_up_over_shards_whatever_their_order_padding_and_dtype(monkeypatch):
    monkeypatch.setattr(checksums, "PIECE", 7)
    whole = torch.randn(6, 10).bfloat16()
    left, right = whole[:, :4].T, torch.nn.functional.pad(whole[:, 4:].float(), (0, 3))
    assert checksums.checksum(left) + checksums.checksum(right) == checksums.checksum(whole)
    assert checksums.checksum(torch.tensor([1.0, -2.0])) == 0x3F + 0x80 + 0xC0
    assert checksums.checksum(torch.tensor([math.inf, -math.inf])) == 0x7F + 0xFF + 2 * 0x80
    assert checksums.checksum(torch.empty(0)) == 0
    whole[3, 3] = math.nan
    assert checksums.checksum(whole) is None


@pytest.mark.parametrize(
    ("sent", "held", "is_comparable", "wrong"),
    [
        ({"q": 100, "k": 7}, [32, 32, 25, 25], True, []),  # Two of four workers have each KV head.
        ({"q": 100, "k": 7}, [32, 32, 25, 24], True, ["q", "k"]),
        ({"q": 100, "k": 7}, [32, 32, 25, 24], False, []),  # A quantising server has other values,
        ({"q": 100, "k": 7}, [32, 32, 25, None], False, ["q", "k"]),  # but none that it has not written.
        ({"q": None, "k": 7}, [None] * 4, True, []),
        ({"q": 100, "k": 7, "ignored": 1}, [107], True, ["ignored"]),
    ],
)
def test_the_workers_checksums_must_add_up_to_the_trainers(sent, held, is_comparable, wrong):
    report = {"targets": {"q": ["qk"], "k": ["qk"]}, "is_comparable": is_comparable}
    assert wrong_weights(sent, [report | {"checksums": {"qk": checksum}} for checksum in held]) == wrong


class Server:
    def __init__(self, model, destination):
        self._model, self._destination = model, destination

    def call(self, method, *arguments):
        url, body = f"{self._destination.urls[0]}/collective_rpc", {"method": method, "args": arguments}
        return httpx.post(url, json=body, headers=authorization(), timeout=60).raise_for_status().json()["results"]

    def abandon_a_sync(self, after):
        with pytest.raises(RunError, match="incomplete"):
            self.sync(after)

    def sync(self, last=None):
        """As a new run's first sync, up to the `last` tensor. Returns the tensors that its error names."""
        architecture = read_architecture(self._model)
        tensors = served_tensors(architecture, read_stacks(architecture, open_weights(self._model)))
        if last:
            tensors = list(tensors)
            tensors = tensors[: [name for name, _ in tensors].index(last) + 1]
        publisher = Publisher(served_shapes(architecture), torch.device("cpu"), threading.Event())
        try:
            assert publisher.publish(buckets(tensors, 2**17), self._destination, "1", {}) == {}
        except ServerError as error:
            return str(error).split("It differs in ")[1].split(". ")[0].split(", ")
        return []


@pytest.fixture
def serving(forked_servers, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)

    @contextmanager
    def serve(model, *settings):
        config = load_config(f"model.path={model}", "model.dtype=bfloat16", "rollout.cpu_cache_gb=1", *settings)
        inputs = ModelInputs(served_model(str(model), config.rollout), model, read_architecture(model), context=256)
        with started(config, inputs) as policies:
            asyncio.run(policies.publish(0))
            yield Server(model, policies.main.servers.destination())

    return serve


def extended_by(kind):
    return f"rollout.arguments=[--worker-extension-cls=tests.support.{kind}]"


@pytest.mark.slow
def test_it_names_what_one_of_two_workers_has_not_written_or_has_written_wrongly(serving, tiny):
    model = tiny("qwen3_5_moe", dtype=torch.bfloat16, num_key_value_heads=1, moe_intermediate_size=64)
    down, norm = f"{EXPERTS}.routed_experts.w2_weight", "model.layers.2.input_layernorm.weight"
    with serving(model, "rollout.tensor=2", extended_by("vllm_faults.Faults")) as server:
        assert server.sync() == []
        for fault, parameter, named in [
            ("expert", down, f"{EXPERTS}.down_proj"),
            ("zeros", down, f"{EXPERTS}.down_proj"),
            ("tensor", norm, norm),
        ]:
            server.call("lose_writes", fault, parameter)
            assert server.sync() == [named]
        server.call("lose_writes")
        assert server.sync() == []


@pytest.mark.slow
def test_it_catches_the_experts_of_gpt_oss_that_a_layerwise_reload_leaves_stale(serving, tiny, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    with serving(tiny("gpt_oss", dtype=torch.bfloat16)) as server:
        named = server.sync()
    assert {f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"} <= set(named), "vLLM may have mended this."
    assert all(".experts." in name for name in named)


@pytest.mark.extended
@pytest.mark.parametrize("family", ["llama", "qwen2_moe", "granitemoe", "glm4_moe", "glm4_moe_lite"])
def test_it_passes_however_a_family_is_split_between_two_workers(serving, tiny, family):
    """vLLM runs the first two through transformers' own classes. Other tests have the other families at TP 2."""
    sizes = {"intermediate_size": 128, "moe_intermediate_size": 64} | (LATENT if family == "glm4_moe_lite" else {})
    with serving(tiny(family, dtype=torch.bfloat16, **sizes), "rollout.tensor=2") as server:
        assert server.sync() == []


@pytest.mark.extended
@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_it_passes_for_a_tied_model_that_stores_its_head_again_as_qwen3_does(serving, tiny, tmp_path, family):
    model = tiny(family, dtype=torch.bfloat16, tie_word_embeddings=True)
    tensors = stored_tensors(model)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    with serving(rewritten(model, tmp_path / "model", tensors)) as server:
        assert server.sync() == []


@pytest.mark.extended
@pytest.mark.parametrize(
    ("backend", "width"), [("FLASHINFER_CUTEDSL", 64), ("FLASHINFER_CUTLASS", 48), ("FLASHINFER_TRTLLM", 128)]
)
def test_it_passes_with_cudas_class_and_its_padded_and_shuffled_experts(serving, tiny, monkeypatch, backend, width):
    monkeypatch.setenv("TEST_MOE_BACKEND", backend)
    model = tiny("qwen3_5_moe", dtype=torch.bfloat16, hidden_size=128, moe_intermediate_size=48)
    with serving(model, extended_by("vllm_cuda_loaders.Described")) as server:
        assert server.call("describe_model") == [["vllm.models.qwen3_5.nvidia.model", width]]
        assert server.sync() == server.sync() == []
