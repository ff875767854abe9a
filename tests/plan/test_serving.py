"""What FP8, whole experts and speculation do to a server's memory and time."""

import json
import math
import re

import numpy as np
import pytest

from megatron_alive import load_config
from megatron_alive.models.table import hf_shapes
from megatron_alive.plan import roofline
from megatron_alive.plan.memory import served_bytes
from megatron_alive.plan.run import checked_run
from megatron_alive.plan.shipped_models import SHIPPED_MODELS
from megatron_alive.rollout.command import UNQUANTISED

RECIPE = "qwen3-30b-a3b-base"
FP8, GUESSES = "rollout.quantization=fp8", "rollout.speculative_tokens=3"


def token_seconds(*settings, batch=64, context=2000):
    return roofline.decoding_seconds(checked_run(load_config(*settings)), batch, context)


@pytest.mark.parametrize("name", ["Qwen/Qwen3-30B-A3B-Base", "Qwen/Qwen3.5-35B-A3B-Base", "Qwen/Qwen3-4B-Base"])
def test_fp8_is_counted_for_the_tensors_that_a_server_is_told_to_quantise(name):
    total = 0
    for tensor, shape in hf_shapes(SHIPPED_MODELS[name]).items():
        is_spared = re.match(UNQUANTISED.removeprefix("re:"), tensor.removesuffix(".weight"))
        is_quantised = ".layers." in tensor and len(shape) == 2 and not is_spared
        total += math.prod(shape) * (1 + 4 / 128**2 if is_quantised else 2)
    # A delta net's two gates are counted with the matrix that they are stacked on.
    assert served_bytes(SHIPPED_MODELS[name], "bfloat16", "fp8").total == pytest.approx(total, rel=2e-4)


def test_fp8_gives_the_cache_what_the_weights_free_and_leaves_the_update_and_the_sync(alive):
    plain, fp8 = (json.loads(alive("plan", RECIPE, *own, "--json")[1]) for own in ([], [FP8]))
    assert fp8["fits"] and 0.5 < fp8["server_weights"] / plain["server_weights"] < 0.52
    assert fp8["server_weights"] + fp8["server_cache"] == plain["server_weights"] + plain["server_cache"]
    assert all(fp8["step_seconds"][part] == plain["step_seconds"][part] for part in ("update", "publish"))
    assert 0.5 < fp8["step_seconds"]["generation"] / plain["step_seconds"]["generation"] < 0.9


def test_fp8_saves_the_reading_of_half_the_layers_bytes_and_nothing_where_arithmetic_is_the_limit():
    def saved(batch):
        plain, fp8 = (token_seconds("qwen3-8b", *own, batch=batch) for own in ([], [FP8]))
        return plain - fp8

    assert saved(1) == pytest.approx(6.95e9 / 4 / (0.7 * 2.8e12), rel=0.01)  # Its model card has 6.95B in the layers.
    assert saved(4096) == 0


@pytest.mark.parametrize("tokens", [4, 16, 64])
def test_whole_experts_wait_for_the_busiest_gpu_as_in_random_routing(tokens):
    rng, chosen = np.random.default_rng(0), np.zeros((1000, 128), bool)
    np.put_along_axis(chosen, rng.random((1000, tokens, 128)).argsort()[..., :8].reshape(1000, -1), True, axis=1)
    by_gpu = chosen.reshape(1000, 4, 32).sum(-1)
    further_experts = (by_gpu.max(-1) - by_gpu.mean(-1)).mean()
    reading = 48 * further_experts * 3 * 2048 * 768 * 2 / (0.7 * 2.8e12)
    whole, sliced = (token_seconds(RECIPE, f"rollout.expert_parallel={on}", batch=tokens) for on in ("true", "false"))
    assert reading < whole - sliced < 2 * reading


def test_guesses_only_cost_time_until_a_share_of_accepted_ones_is_stated(plan):
    plain, unknown = token_seconds(RECIPE), token_seconds(RECIPE, GUESSES)
    assert token_seconds(RECIPE, GUESSES, "plan.accepted_share=0.3") < plain < unknown
    assert token_seconds(RECIPE, "plan.accepted_share=0.3") == plain
    assert "0% are taken to be accepted guesses, so speculating only costs" in " ".join(plan(RECIPE, GUESSES).split())


def test_a_pass_yields_at_most_its_guesses_and_one_token_and_pays_for_them_all(plan):
    settings = "qwen3-8b", GUESSES, "plan.accepted_share=0.99"
    assert token_seconds(*settings, batch=1) == pytest.approx(token_seconds("qwen3-8b", batch=1) / 4, rel=0.02)
    large = {"batch": 16384, "context": 1}
    assert token_seconds(*settings, **large) == pytest.approx(token_seconds("qwen3-8b", **large), rel=0.02)
    assert "75% are taken to be accepted guesses, by plan.accepted_share" in " ".join(plan(*settings).split())
