"""The command line of a server on GPUs, through vLLM's own parser and its checks for CUDA."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_alive import load_config
from megatron_alive.base.errors import UserError
from megatron_alive.config.variants import resolve
from megatron_alive.driver.inputs import ModelInputs
from megatron_alive.driver.servable import servable_folder
from megatron_alive.models.architecture import read_architecture
from megatron_alive.process.agent import HOST, PORT
from megatron_alive.process.placement import decide_sharing
from megatron_alive.rollout.api import Served
from megatron_alive.rollout.command import check_given_servers, server_spec
from tests.config.test_serving import LOSSY_SPELLINGS, QUANTISING_SPELLINGS
from tests.support.configs import GPU_RECIPES, MODELS
from tests.support.models import load_model, save_tokenizer

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def on_gpus(config):
    return decide_sharing(resolve(config).models, config.rollout, on_gpu=True)


def test_every_gpu_recipes_server_is_configured_as_the_recipe_says(tmp_path):
    lines, expected, environment = [], [], {}
    remedies = "qwen3-30b-a3b-base-colocated", "actor.replay_routing=sampler", "model.float32_head=true"
    faster = "qwen3-30b-a3b-base", "rollout.tensor=4", "rollout.quantization=fp8", "rollout.speculative_tokens=3"
    for number, config in enumerate([*map(load_config, GPU_RECIPES), load_config(*faster), load_config(*remedies)]):
        sizes, rollout = MODELS[config.model.path][0], config.rollout
        family = sizes["model_type"].title().replace("_", "")
        source = save_tokenizer(tmp_path / str(number))
        (source / "config.json").write_text(json.dumps(sizes | {"architectures": [f"{family}ForCausalLM"]}))
        inputs = ModelInputs(resolve(config).models[0], source, read_architecture(source))
        folder, has_states = servable_folder(inputs, False, source), bool(inputs.architecture.features.delta_net)
        order = server_spec(config, on_gpus(config), folder, 8192, False)
        environment |= order.environment
        assert order.command[1:3] == ["-m", "megatron_alive.rollout.vllm_plugin.serve"]
        lines.append(json.dumps([{HOST: "127.0.0.1", PORT: "8000"}.get(word, word) for word in order.command[3:]]))
        expected.append(
            {
                "platform": "cuda",
                "dtype": "torch.bfloat16",
                "head": "torch.float32" if config.model.float32_head else "torch.bfloat16",
                "routes": config.actor.replay_routing == "sampler",
                "class": "Qwen3_5MoeForCausalLM" if has_states else f"{family}ForCausalLM",
                "quantisation": "fp8_per_block" if rollout.quantization == "fp8" else None,
                "rounds": rollout.quantization == "fp8",
                "guesses": ["ngram", 3, "standard"] if rollout.speculative_tokens else None,
                "spreads": rollout.expert_parallel or rollout.quantization == "fp8",
                "states": ["float32", rollout.max_requests] if has_states else None,
                "context": 8192,
                "eager": False,
                "tensor": rollout.tensor,
                "memory": rollout.memory_share or (0.8 if rollout.colocate else 0.85),
                "sleeps": rollout.colocate,
                "prefix_caching": True,
                "engine": "IpcEngine" if rollout.colocate else "NCCLWeightTransferEngine",
            }
        )
    spellings = [json.dumps(json.loads(lines[0]) + own) for own in LOSSY_SPELLINGS + QUANTISING_SPELLINGS]
    result = subprocess.run(
        [sys.executable, "-m", "tests.support.gpu.serve"],
        input="\n".join(lines + spellings),
        env=os.environ | environment | {"VLLM_LOGGING_STREAM": "ext://sys.stderr"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-5000:]
    found = list(map(json.loads, result.stdout.splitlines()))
    assert found[: len(lines)] == expected
    lossy, quantising = [(["ngram", 3, "synthetic"], False)], [(None, True)]
    read = [(own["guesses"], own["rounds"]) for own in found[len(lines) :]]
    assert read == lossy * len(LOSSY_SPELLINGS) + quantising * len(QUANTISING_SPELLINGS)


@pytest.mark.gpu_path
@pytest.mark.parametrize(("family", "is_latent"), [("deepseek_v3", True), ("glm4_moe", False)])
def test_only_latent_attention_has_its_norms_set_as_in_transformers(tiny, family, is_latent):
    config, folder = load_config("quickstart"), tiny(family)
    spec = server_spec(config, on_gpus(config), folder, 256, True)
    overrides = json.loads(spec.command[spec.command.index("--hf-overrides") + 1])
    attention = load_model(folder).model.layers[0].self_attn
    assert overrides.get("latent_norm_eps") == (attention.kv_a_layernorm.variance_epsilon if is_latent else None)
    assert ("ALIVE_VLLM_LATENT" in spec.environment) is is_latent


def test_no_command_line_is_made_for_what_the_device_cannot_do(tiny):
    config = load_config("quickstart", "model.dtype=float32", "rollout.quantization=fp8")
    with pytest.raises(UserError, match="on a GPU needs"):
        server_spec(config, on_gpus(config), tiny("glm4_moe"), 256, True)


def test_a_running_server_with_a_quantised_cache_needs_importance_weights(monkeypatch):
    served = Served("model", "model", 256, "", {"quantization": None, "cache_dtype": "fp8"})
    monkeypatch.setattr("megatron_alive.rollout.command.what_is_served", lambda _: served)
    check_given_servers(load_config("model.path=m", "objective.importance_weights=true"), ["url"])
    with pytest.raises(UserError, match="quantises its weights or its KV cache"):
        check_given_servers(load_config("model.path=m"), ["url"])
