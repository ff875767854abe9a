"""The real vLLM, started and updated as a run does it. It is no fork, so its imports and sockets are its own."""

import asyncio
import json
import os
import shutil
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import httpx
import numpy as np
import psutil
import pytest
import torch
from transformers import TopPLogitsWarper

from megatron_alive import load_config
from megatron_alive.base.errors import UserError
from megatron_alive.base.key import authorization, run_key
from megatron_alive.base.stop import Stop
from megatron_alive.driver.preflight import preflight
from megatron_alive.driver.processes import running_policies
from megatron_alive.objective.samples import Sample
from megatron_alive.process.machine import visible_gpus
from megatron_alive.process.placement import local_placement
from megatron_alive.records.folder import RunFolder
from megatron_alive.rollout.api import what_is_served
from megatron_alive.rollout.client import Client, CompletionsClient
from megatron_alive.rollout.request import Request
from megatron_alive.rollout.servers import ServerHolds
from megatron_alive.selfplay.prompts import Prompts
from megatron_alive.selfplay.sampler import Sampler
from megatron_alive.text.tokenizer import Tokenizer
from tests.support.command import babble, descendants, wait_for
from tests.support.models import load_model, response_logprobs
from tests.support.ranks import actor_config, export, ranks

HAS_VLLM = find_spec("vllm") or os.environ.get("ALIVE_VLLM_PYTHON")
pytestmark = [pytest.mark.slow, pytest.mark.gpu_server, pytest.mark.skipif(not HAS_VLLM, reason="needs vLLM")]

TEMPERATURE = 0.7
# Long enough to fill blocks of the prefix cache.
PROMPT = np.arange(100, dtype=np.int32)
# In float32 the engines differ by about 1e-5, and one update moves these log-probabilities by more than 0.1.
TOLERANCE = 1e-3


@pytest.fixture(scope="module", params=["qwen3_moe", pytest.param("llama", marks=pytest.mark.extended)])
def served(request, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    source = shutil.copytree(tiny(request.param), folder / "source")
    (source / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1, "top_p": 0.1}))
    with ranks(actor_config(source)) as actor:
        model = export(actor, folder / "export")
    settings = [f"selfplay.temperature={TEMPERATURE}", "optimizer.lr=1e-2", "rollout.arguments=[--load-format=auto]"]
    config = load_config(*babble(folder, model), *settings, "prompts.solver.max_tokens=200")
    inputs = preflight(config)
    placement = local_placement(inputs.resolved.models, config.rollout, visible_gpus())
    with running_policies(inputs.config, inputs.models, placement, RunFolder(folder), Stop()) as policies:
        actor, servers = policies.main.actor, policies.main.servers
        servers.make_ready()
        body = {"prompt": PROMPT.tolist(), "max_tokens": 8, "logprobs": 0, "return_token_ids": True}
        own = httpx.post(f"{servers.urls[0]}/v1/completions", json=body, headers=authorization(), timeout=120).json()

        def publish(step):
            asyncio.run(policies.publish(step))
            state.versions = policies.main.versions(step, step)

        state = SimpleNamespace(
            actor=actor, servers=servers, url=servers.urls[0], model=model, own=own["choices"][0], publish=publish
        )
        publish(0)
        yield state


def generate(served, count, max_tokens=16, stop_ids=(), top_p=1.0):
    async def ask():
        async with served.servers.client(Client, 64) as client:
            request = Request(PROMPT, max_tokens, TEMPERATURE, 0, stop_ids, top_p=top_p, versions=served.versions)
            completions = await asyncio.gather(*(client.generate(replace(request, seed=n)) for n in range(count)))
            return completions, sum(completion.cached_tokens for completion in completions)

    return asyncio.run(ask())


def largest_gap(model, completions):
    with torch.no_grad():
        expected = [response_logprobs(model, PROMPT.tolist(), c.ids.tolist(), TEMPERATURE) for c in completions]
    return max(np.abs(c.logprobs - logprobs.numpy()).max() for c, logprobs in zip(completions, expected, strict=True))


def test_vllm_loads_an_export_as_it_is(served):
    expected = response_logprobs(load_model(served.model), PROMPT.tolist(), served.own["token_ids"])
    assert served.own["logprobs"]["token_logprobs"] == pytest.approx(expected.tolist(), abs=TOLERANCE)


def test_a_generation_config_with_top_k_does_not_narrow_sampling(served):
    completions, _ = generate(served, 48, max_tokens=1)
    assert len({int(completion.ids[0]) for completion in completions}) > 15


def outside_the_nucleus(model, ids, top_p):
    """Counts the tokens that transformers would not have sampled."""
    with torch.no_grad():
        logits = model(torch.tensor([[*PROMPT, *ids[:-1]]])).logits[0, len(PROMPT) - 1 :]
    kept = TopPLogitsWarper(top_p)(None, logits / TEMPERATURE).isfinite()
    return int((~kept[range(len(ids)), ids.tolist()]).sum())


def test_top_p_narrows_the_tokens_and_leaves_their_logprobs_as_the_trainer_computes_them(served):
    """Renormalised over this nucleus, each would be higher by about 0.5."""

    async def sample(kind, top_ps):
        async with served.servers.client(kind, 64) as client:
            requests = [Request(PROMPT, 16, TEMPERATURE, seed, top_p=top_p) for seed, top_p in enumerate(top_ps)]
            return await asyncio.gather(*map(client.generate, requests))

    model = load_model(served.model)
    mixed = asyncio.run(sample(Client, [0.6, 1.0] * 8))  # Both kinds share a batch.
    narrowed, whole, evaluated = mixed[::2], mixed[1::2], asyncio.run(sample(CompletionsClient, [0.6] * 8))
    assert not any(outside_the_nucleus(model, completion.ids, 0.6) for completion in narrowed + evaluated)
    assert sum(outside_the_nucleus(model, completion.ids, 0.6) for completion in whole) > 20
    assert len({int(completion.ids[0]) for completion in narrowed}) > 1
    assert largest_gap(model, mixed) < 1e-4


def test_the_token_that_stops_an_output_is_part_of_it(served):
    completions, _ = generate(served, 8, max_tokens=100, stop_ids=tuple(range(60)))
    assert all(c.ids[-1] in (*range(60), 256) and min(c.ids[:-1], default=60) >= 60 for c in completions)
    assert all(len(c.ids) == len(c.logprobs) and not c.cut_off for c in completions)


def test_a_role_may_have_more_stop_texts_than_the_server_takes(served):
    """Whichever four of them the server gets, the same seeds must give the same outputs."""

    async def sample(stop):
        config = load_config("model.path=m", "prompts.style=plain", f"prompts.solver.stop={list(stop)}")
        prompts = Prompts(config.prompts, Tokenizer(served.model))
        async with served.servers.client(Client, 1) as client:
            sampler = Sampler(
                prompts, 1000, TEMPERATURE, lambda request: client.generate(replace(request, max_tokens=60))
            )
            outputs = [await sampler.sample("solver", text_prompt, (0, 0, 0, n)) for n in range(16)]
        return [[prompts.tokenizer.decode([token]) for token in output.ids.tolist()] for output in outputs]

    # PROMPT ends in bytes that are no text. vLLM's decoder then takes it all for output, and finds letters in it.
    text_prompt = PROMPT[:94]
    letters = "abcdefghijklmnopqrstuvwx"
    outputs = asyncio.run(sample(letters))
    assert outputs == asyncio.run(sample(letters[::-1]))
    assert any(tokens[-1] in set(letters[4:-4]) for tokens in outputs)
    assert not any(set("".join(tokens[:-1])) & set(letters) for tokens in outputs)


def test_after_each_update_a_cached_prompt_gets_the_trainers_logprobs(served, tmp_path):
    generate(served, 1)
    before = load_model(served.model)
    for step in (1, 2):
        completions, cached = generate(served, 4, top_p=1 / step)
        assert cached > 0
        samples = [Sample(n % 2, "solver", PROMPT, c.ids, n - 1.5, c.logprobs) for n, c in enumerate(completions)]
        assert served.actor.train(samples, step)["logprob_gap"] < TOLERANCE / 10
        served.publish(step)
        after, (completions, _) = load_model(export(served.actor, tmp_path / str(step))), generate(served, 4)
        assert largest_gap(after, completions) < TOLERANCE
        assert largest_gap(before, completions) > 100 * TOLERANCE
        before = after


def test_weights_that_arrive_in_mid_generation_give_each_later_token_its_own_versions_logprob(served, tmp_path):
    """The requests are held at a few tokens, so that the new weights are sure to find them unfinished."""
    served.publish(10)
    models, actor = {10: load_model(export(served.actor, tmp_path / "10"))}, served.actor
    actor.train([Sample(0, "solver", PROMPT, PROMPT[n : n + 9], n - 1.5) for n in range(4)], 11)
    models[11] = load_model(export(actor, tmp_path / "11"))
    request = Request(PROMPT, 250, TEMPERATURE, 0, versions={served.servers.version(n): n for n in models})

    def counted(name):
        lines = httpx.get(f"{served.url}/metrics", headers=authorization()).text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}_total"))

    def publish_once_they_run(tokens):
        wait_for(lambda: counted("generation_tokens") > tokens + 40, interval=0.001)
        httpx.post(f"{served.url}/pause?mode=keep&clear_cache=false", headers=authorization()).raise_for_status()
        served.publish(11)

    async def sample():
        async with served.servers.client(Client, 64) as client:
            publishing = asyncio.to_thread(publish_once_they_run, counted("generation_tokens"))
            return await asyncio.gather(publishing, *(client.generate(replace(request, seed=n)) for n in range(8)))

    finished, tokens = counted("request_success"), counted("generation_tokens")
    _, *completions = asyncio.run(sample())
    assert any(set(completion.versions) == {10, 11} for completion in completions)
    # No request was dropped or started again.
    assert counted("request_success") - finished == 8
    assert counted("generation_tokens") - tokens == sum(len(completion.ids) for completion in completions)
    for completion in completions:
        with torch.no_grad():
            old, new = (
                response_logprobs(m, PROMPT.tolist(), completion.ids.tolist(), TEMPERATURE).numpy()
                for m in models.values()
            )
        is_old = completion.versions == 10
        assert np.abs(completion.logprobs - np.where(is_old, old, new)).max() < TOLERANCE
        assert np.abs(completion.logprobs - np.where(is_old, new, old)).max() > 10 * TOLERANCE


def test_one_run_at_a_time_holds_a_server_and_its_hold_ends_with_it(served, monkeypatch):
    monkeypatch.setattr("megatron_alive.rollout.api.RELEASE_SECONDS", 1)
    with closing(ServerHolds()) as second:
        with closing(ServerHolds()) as first:
            first.hold(served.url)
            first.hold(served.url)
            with pytest.raises(UserError, match=f"held by another run .{first.run_name}"):
                second.hold(served.url)
        second.hold(served.url)


def test_a_server_tells_its_model_its_settings_and_whose_weights_it_has(served):
    found = what_is_served([f"{served.url}/"])
    assert (found.path, found.settings["dtype"]) == (str(served.model), "float32")
    assert found.published in served.versions


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer guess"}])
def test_every_route_asks_for_the_key(served, headers):
    routes = httpx.get(f"{served.url}/openapi.json", headers=authorization(), timeout=60).json()["paths"]
    assert {"/update_weights", "/collective_rpc"} <= routes.keys()
    with httpx.Client(base_url=served.url, headers=headers) as http:
        assert {http.request(method, route).status_code for route in routes for method in routes[route]} == {401}


def test_nothing_listens_beyond_loopback_or_shows_the_key(served):
    family = [p for p in psutil.Process().children(recursive=True) if p.status() != psutil.STATUS_ZOMBIE]
    sockets = [c for p in [psutil.Process(), *family] for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert {connection.laddr.ip for connection in sockets} == {"127.0.0.1"}
    files = [path for path in served.model.parent.rglob("*") if path.is_file()]
    assert any(path.name == "server-0.log" for path in files)
    assert not any(run_key() in " ".join(process.cmdline()) for process in family)
    assert not any(run_key().encode() in path.read_bytes() for path in files)


@pytest.mark.skipif(bool(visible_gpus()), reason="only a CPU's cache is in host memory")
def test_the_cache_takes_memory_only_where_it_is_used(served):
    generate(served, 2)
    regions = [region for process in descendants() for region in process.memory_maps(grouped=False)]
    caches = [region for region in regions if region.perms == "rw-p" and region.size > 0.99 * 2**30]
    assert caches and all(0 < cache.rss < cache.size / 2 for cache in caches)


def test_an_incomplete_update_is_an_error(served, tmp_path):
    with httpx.Client(base_url=served.url, headers=authorization(), timeout=60) as http:
        http.post("/pause?mode=wait").raise_for_status()
        http.post("/start_weight_update", json={}).raise_for_status()
        answer = http.post("/finish_weight_update", json={"weight_version": "empty"})
    assert answer.is_error
    assert "incomplete" in answer.text

    # The next publish mends that, and an update that a dead trainer left open.
    httpx.post(f"{served.url}/start_weight_update", json={}, headers=authorization())
    url = served.url
    served.publish(99)
    assert served.servers.urls == (url,)
    assert largest_gap(load_model(export(served.actor, tmp_path / "hf")), generate(served, 2)[0]) < TOLERANCE
