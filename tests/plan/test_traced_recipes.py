"""Every shipped GPU recipe, traced at its model's full size, with the layers that it asks for."""

import json
from pathlib import Path

import pytest

from megatron_alive import load_config
from megatron_alive.actor.settings import actor_settings
from megatron_alive.models.architecture import read_architecture
from megatron_alive.plan import estimate
from megatron_alive.plan.gpus import speeds
from megatron_alive.plan.shipped_models import SHIPPED_MODELS
from megatron_alive.plan.update_time import row_seconds
from megatron_alive.plan.workload import step_workload
from tests.support.configs import GPU_RECIPES, MODELS

TRACES = {}


@pytest.fixture(autouse=True)
def tracing_each_trainer_once(monkeypatch):
    """Recipes that differ only in their servers have the same trainer and row, and so the same trace."""
    trace_fullest = estimate.trace_fullest

    def remembered(config, model, stages, tokens):
        key = read_architecture(Path(model)), actor_settings(config), config.plan.gpu, config.prompts.solver.max_tokens
        if repr(key) not in TRACES:
            TRACES[repr(key)] = trace_fullest(config, model, stages, tokens)
        return TRACES[repr(key)]

    monkeypatch.setattr(estimate, "trace_fullest", remembered)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", GPU_RECIPES)
def test_it_passes_the_trace_fits_its_gpu_and_is_within_15_percent_of_the_quick_estimate(plan, recipe):
    config = load_config(recipe)
    result = plan(recipe, "--trace", "--json", model=MODELS[config.model.path][0])
    trace = result["trace"]
    stage = result["stages"][trace["stage"]]
    held = stage["weights"] + stage["gradients"] + stage["optimizer"]
    assert result["fits"] and trace["peak_bytes"] + stage["headroom"] < result["gpu_bytes"]
    assert trace["layers"] == result["layers"]
    assert config.actor.kernels in ("auto", trace["layers"])
    assert trace["tokens"] == config.actor.row_tokens
    assert stage["activations"] == pytest.approx(trace["peak_bytes"] - held, rel=0.15)
    assert all(trace[key] > 0 for key in ("flops", "launches", "seconds"))

    model = SHIPPED_MODELS[config.model.path]
    assert bool(trace["host_syncs"]) == bool(model.experts)  # Only the experts' counts are read back.
    row = row_seconds(config, model, step_workload(config), speeds(trace["gpu"]), trace["stage"], trace["tokens"])
    assert row == pytest.approx(trace["seconds"] + trace["exchange_seconds"], rel=0.15)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("Qwen/Qwen3-30B-A3B-Base", "Qwen3-30B-A3B"),
        ("Qwen/Qwen3-8B-Base", "Qwen3-8B-Base"),
        ("Qwen/Qwen3-4B-Base", "Qwen3-4B"),
        ("Qwen/Qwen2.5-7B", "Qwen2.5-7B"),
    ],
)
def test_those_sizes_are_the_real_configs(shared_data, tmp_path, name, file):
    (tmp_path / "config.json").write_text(json.dumps(MODELS[name][0]))
    ours, real = (vars(read_architecture(path)) for path in (tmp_path, shared_data / f"model_configs/{file}.json"))
    assert {key for key in real if ours[key] != real[key]} <= {"context", "rope", "renormalise_router"}


@pytest.mark.slow
def test_on_torchs_layers_the_30b_keeps_its_modelled_speed_launches_and_waits(plan):
    model = MODELS["Qwen/Qwen3-30B-A3B-Base"][0]
    result = plan("qwen3-30b-a3b-base", "actor.kernels=torch", "--gpu", "h100", "--trace", "--json", model=model)
    trace = result["trace"]
    assert result["fits"]
    assert trace["tokens"] / trace["seconds"] >= 13_000
    assert trace["launches"] <= 9_000
    assert trace["host_syncs"] <= 48 + result["recomputed"][0]["layers"]
