"""A real server that quantises to FP8, or spreads its experts, against transformers with weights that we round."""

import asyncio
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from megatron_alive import load_config
from megatron_alive.base.errors import UserError
from megatron_alive.config.keys import with_values
from megatron_alive.config.layout import server_problems
from megatron_alive.config.variants import resolve
from megatron_alive.driver.inputs import ModelInputs
from megatron_alive.models.architecture import read_architecture
from megatron_alive.objective.samples import Sample
from megatron_alive.rollout.client import Client
from megatron_alive.rollout.command import check_given_servers
from megatron_alive.rollout.request import Request
from tests.rollout.test_families import LATENT, TOLERANCE
from tests.rollout.test_weight_check import EXPERTS, Server, extended_by, serving  # noqa: F401
from tests.support import reference
from tests.support.command import babble, read_lines
from tests.support.models import (
    FAMILIES,
    assert_same_bits,
    largest_difference,
    load_model,
    response_logprobs,
    stored_tensors,
)
from tests.support.ranks import fork_the_drivers_ranks
from tests.support.releases import rewritten
from tools.bench.nccl_on_cpu import started_with_nccl
from tools.bench.ours import started

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("forked_servers")]

PROMPT = np.arange(40, dtype=np.int32)
FP8, SPREAD = "rollout.quantization=fp8", "rollout.expert_parallel=true"
# No block then spans two projections or two workers, so the reference need not know how vLLM joins and cuts them.
SIZES = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 128}
WIDTHS = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 256, "linear_key_head_dim": 128}
PRODUCTS = re.compile(r"_proj(_qkv|_z|_qkvz|_with_mqa)?(\.weight)?$|\.w\d\.weight$|put_linear\.weight$")


def in_whole_blocks(tiny, family, **options):
    own = FAMILIES[family]
    sizes = SIZES | {"intermediate_size": 256} | {key: width for key, width in WIDTHS.items() if key in own}
    if "linear_key_head_dim" in own:
        sizes["linear_value_head_dim"] = 64
    if "n_routed_experts" in own:  # The shared expert is so many times as wide as another.
        sizes["n_shared_experts"] = 2
    if "kv_lora_rank" in own:
        sizes |= LATENT | {"q_lora_rank": own["q_lora_rank"] and 128}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4}  # Two queries of 192 make whole blocks.
    return tiny(family, **sizes, **options)


def rounded(matrices):
    """Returns what is left of the values in FP8, with a scale for each block of 128 × 128."""
    result = matrices.clone()
    for matrix in result.view(-1, *result.shape[-2:]):
        for block in (block for rows in matrix.split(128) for block in rows.split(128, dim=1)):
            scale = block.abs().max() / 448
            block.copy_((block * (1 / scale)).to(torch.float8_e4m3fn).float() * scale)
    return result


def gap_to(folder, samples):
    model, prompt = load_model(folder), PROMPT.tolist()
    with torch.no_grad():
        gaps = [response_logprobs(model, prompt, s.response_ids.tolist()).numpy() - s.sampler_logprobs for s in samples]
    return np.abs(np.concatenate(gaps)).mean()


async def publish_and_sample(policies, step):
    await policies.publish(step)
    async with policies.main.servers.client(Client, 8) as client:
        answers = await asyncio.gather(*(client.generate(Request(PROMPT, 8, 1.0, seed)) for seed in range(4)))
    return [Sample(0, "solver", PROMPT, answer.ids, n - 1.5, answer.logprobs) for n, answer in enumerate(answers)]


@pytest.fixture
def syncing(tiny, monkeypatch, tmp_path):
    """Syncs, samples and trains twice, and then calls `afterwards` while the server still runs."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)

    def sync(family, transport, *settings, afterwards=None):
        model = in_whole_blocks(tiny, family)
        usual = "model.dtype=float32", "rollout.cpu_cache_gb=1", "optimizer.lr=3e-3", "rollout.bucket_mb=0.1"
        config = load_config(f"model.path={model}", *usual, f"rollout.colocate={transport == 'ipc'}", *settings)
        inputs = ModelInputs(resolve(config).models[0], model, read_architecture(model), context=256)
        assert not list(server_problems(config.rollout.tensor, inputs.architecture, config.rollout))
        if transport != "nccl":
            fork_the_drivers_ranks(monkeypatch)
        with (started_with_nccl if transport == "nccl" else started)(config, inputs) as policies:
            assert policies.main.servers.destination().transport == transport
            for step in (0, 1):
                samples = asyncio.run(publish_and_sample(policies, step))
                actor, exact, served = policies.take_turn(policies.main), tmp_path / str(step), tmp_path / f"{step}s"
                exact.mkdir()
                actor.ranks.export(exact)
                tensors = stored_tensors(exact)
                if FP8 in settings:
                    tensors |= {name: rounded(tensor) for name, tensor in tensors.items() if PRODUCTS.search(name)}
                assert gap_to(rewritten(exact, served, tensors), samples) < TOLERANCE
                gap = actor.train(samples, step + 1)["logprob_gap"]
                assert gap == pytest.approx(gap_to(exact, samples), abs=TOLERANCE)
                assert (gap > 100 * TOLERANCE) == (FP8 in settings)
            assert gap_to(tmp_path / "0s", samples) > 1000 * TOLERANCE  # The second sync brought other weights.
            if afterwards:
                afterwards(config, Server(model, policies.main.servers.destination()), policies.main.servers.urls)

    return sync


def test_two_workers_quantise_their_own_experts_at_each_sync_and_the_check_names_what_one_has_lost(syncing):
    def break_it(config, server, urls):
        check_given_servers(config, urls)
        with pytest.raises(UserError, match=r"has rollout\.quantization=fp8"):
            check_given_servers(with_values(config, {"rollout.quantization": "none"}), urls)
        down, output = f"{EXPERTS}.routed_experts.w2_weight", "model.layers.0.self_attn.o_proj.weight"
        for fault, parameter, named in [
            ("zeros", down, f"{EXPERTS}.down_proj"),
            ("stale", output, output),
            ("stale", f"{output}_scale_inv", output),
        ]:
            server.call("quantise_wrongly", fault, parameter)
            assert server.sync() == [named]
        server.call("quantise_wrongly")
        server.abandon_a_sync(after="model.layers.0.self_attn.k_proj.weight")
        assert server.sync() == []

    syncing("qwen3_moe", "files", FP8, "rollout.tensor=2", extended_by("vllm_faults.Faults"), afterwards=break_it)


def test_a_run_and_its_replay_weigh_importance_unasked_and_an_evaluation_says_what_it_scored(
    alive, tiny, tmp_path, monkeypatch
):
    fork_the_drivers_ranks(monkeypatch)
    monkeypatch.chdir(tmp_path)
    model, trained = in_whole_blocks(tiny, "qwen3", babbles=True), Path("run/hf")
    settings = [*babble(tmp_path, model), "run.steps=1", "optimizer.epsilon=1e-5", "selfplay.documents_per_step=2"]

    def run(*arguments, status=0):
        found, output, errors = alive(*arguments)
        assert found == status, errors
        return output + errors

    assert "importance_weights=true" in run("train", *settings, "rollout.arguments=[-q, fp8_per_block]", status=2)
    run("train", *settings, FP8, "run.dir=run", "run.record_samples=true")
    steps = [read_lines(Path("run/samples/step_000001.jsonl"))]
    for importance in (True, False):
        plain, _ = reference.train(model, steps, "gspo", 3e-4, 4e-4, 2, 1e-3, 1e-5, importance=importance)
        assert (largest_difference(plain, load_model(trained)) < 1e-4) == importance
    run("train", "run/config.yaml", "run.replay=run", "run.dir=replayed")
    assert_same_bits(trained, Path("replayed/hf"))

    Path("sums.jsonl").write_text(json.dumps({"question": "1 + 1?", "answer": "#### 2"}))
    scoring = "eval", "run", "gsm8k", "--data=sums.jsonl", "--out=scores", "eval.max_tokens=4", "rollout.cpu_cache_gb=1"
    assert "quantization: fp8" in run(*scoring, FP8)
    assert "differ in: quantization" in run(*scoring, status=2)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("family", "transport", "settings"),
    [
        ("qwen3_moe", "ipc", [FP8]),
        ("qwen3_moe", "nccl", [FP8, SPREAD, "rollout.tensor=2"]),
        ("qwen3_moe", "nccl", [SPREAD, "rollout.tensor=2"]),
        ("qwen3_5_moe", "files", [FP8, SPREAD, "rollout.tensor=2"]),
        ("mixtral", "files", [FP8, "rollout.tensor=2"]),
        ("gpt_oss", "files", [SPREAD, "rollout.tensor=2"]),
        ("deepseek_v3", "files", [SPREAD, "rollout.tensor=2"]),
        ("deepseek_v3", "files", [FP8, SPREAD, "rollout.tensor=2"]),
        ("qwen2_moe", "files", [FP8, SPREAD, "rollout.tensor=2"]),
        ("glm4_moe", "files", [FP8, SPREAD, "rollout.tensor=2"]),
        ("granitemoe", "files", [SPREAD, "rollout.tensor=2"]),
        *((family, "files", [FP8]) for family in FAMILIES if family != "gpt_oss" and not family.endswith("_text")),
    ],
    ids=str,
)
def test_each_family_and_transport_keeps_its_routers_and_gates_and_takes_new_weights(
    syncing, family, transport, settings
):
    syncing(family, transport, *settings)


@pytest.mark.extended
def test_cudas_class_for_qwen3_5_keeps_its_routers_and_gates_too(serving, tiny, monkeypatch):  # noqa: F811
    monkeypatch.setenv("TEST_MOE_BACKEND", "TRITON")
    with serving(in_whole_blocks(tiny, "qwen3_5_moe"), FP8, extended_by("vllm_cuda_loaders.Described")) as server:
        assert server.sync() == server.sync() == []
        products = ["down_proj", "gate_up_proj", "in_proj_qkvz", "o_proj", "out_proj", "qkv_proj", "routed_experts"]
        assert server.call("list_quantised") == [products]
