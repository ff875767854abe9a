"""The experts that a real server chose, from its reply to the trainer's update and to a replay."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from megatron_alive import load_config
from megatron_alive.config.variants import resolve
from megatron_alive.driver.inputs import ModelInputs
from megatron_alive.models.architecture import read_architecture
from megatron_alive.objective.samples import Sample
from megatron_alive.records.folder import RunFolder
from megatron_alive.records.samples import read_samples
from megatron_alive.rollout.client import Client
from megatron_alive.rollout.request import Request
from tests.support import reference
from tests.support.command import babble, read_lines
from tests.support.models import assert_same_bits, load_model
from tests.support.ranks import fork_the_drivers_ranks
from tools.bench.ours import started

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("forked_servers")]

SAMPLER = "actor.replay_routing=sampler"


@pytest.mark.extended
@pytest.mark.parametrize("tensor", [1, 2])
def test_they_are_those_of_transformers_also_from_the_prefix_cache(tiny, monkeypatch, tensor):
    model, prompt = tiny("qwen3_moe"), np.arange(70, dtype=np.int32)
    settings = "model.dtype=float32", "rollout.cpu_cache_gb=1", f"rollout.tensor={tensor}", SAMPLER
    config = load_config(f"model.path={model}", *settings)
    fork_the_drivers_ranks(monkeypatch)

    async def sample_twice(policies):
        await policies.publish(0)
        async with policies.main.servers.client(Client, 8) as client:
            return [await client.generate(Request(prompt, 40, 1.0, seed, wants_routes=True)) for seed in (0, 1)]

    inputs = ModelInputs(resolve(config).models[0], model, read_architecture(model), context=256)
    with started(config, inputs) as policies:
        answers = asyncio.run(sample_twice(policies))
        assert [answer.cached_tokens for answer in answers] == [0, 64]
        for answer in answers:
            tokens = torch.tensor([[*prompt, *answer.ids[:-1]]])
            logits = torch.stack(load_model(model)(tokens, output_router_logits=True).router_logits, dim=1)
            assert (np.sort(logits.topk(answer.routes.shape[-1]).indices.numpy()) == np.sort(answer.routes)).all()

        samples = [Sample(0, "solver", prompt, a.ids, 0.0, a.logprobs, routes=a.routes) for a in answers]
        wrong = [replace(sample, routes=sample.routes[::-1]) for sample in samples]
        actor = policies.take_turn(policies.main)
        assert actor.train(samples, 1)["logprob_gap"] < 1e-4 < 1e-3 < actor.train(wrong, 2)["logprob_gap"]


def test_a_lagging_run_trains_on_them_and_its_replay_has_the_same_bits(alive, replay, tiny, tmp_path):
    settings = [*babble(tmp_path, tiny("qwen3_moe", babbles=True)), SAMPLER, "run.steps=4", "model.dtype=bfloat16"]
    settings += [
        "model.float32_head=true",
        "objective.token_band=[0.5, 2]",
        "rollout.max_staleness=2",
        "optimizer.lr=1e-4",
    ]
    status, _, errors = alive("train", *settings, "run.dir=live", "run.record_samples=true")
    assert status == 0 and "Lost the server" not in errors, errors
    metrics = read_lines(tmp_path / "live/metrics.jsonl")
    assert max(line["staleness"] for line in metrics) > 0 and all("masked" in line for line in metrics)
    samples = read_samples(RunFolder("live").samples_file(4), 2**31)
    assert {(sample.term, sample.routes is not None) for sample in samples} == {
        ("constructor", True),
        ("solver", True),
        ("fcp", False),
    }
    replay(*settings, "run.replay=live", "run.dir=replayed")
    assert_same_bits(tmp_path / "live/hf", tmp_path / "replayed/hf")


@pytest.mark.parametrize(
    ("sizes", "message"),
    [(None, "was not recorded with actor.replay_routing=sampler"), ((1, 200, 2), "has routes of another model")],
)
def test_a_replay_refuses_routes_that_are_absent_or_do_not_fit(replay, tmp_path, sizes, message):
    if sizes:
        samples = reference.with_random_routes(reference.make_samples(0, documents=2), *sizes)
        RunFolder("recorded").samples_file(1).write_text("\n".join(map(json.dumps, samples)))
    assert message in replay(SAMPLER, status=2)
