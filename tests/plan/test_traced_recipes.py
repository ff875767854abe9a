"""Every shipped GPU recipe, traced at its model's full size, with the layers that it asks for."""

import json

import pytest

from megatron_alive import load_config
from megatron_alive.models.architecture import read_architecture
from megatron_alive.plan import estimate
from megatron_alive.plan.recomputation import planned_recomputation
from megatron_alive.plan.roofline import row_flops
from tests.support.configs import GPU_RECIPES, MODELS

TRACES = {}
# These run the same lines as another recipe, at other sizes.
OTHER_SIZES = ("instruct", "qwen3-4b", "x80gb")
RECIPES = [
    pytest.param(recipe, [], marks=[pytest.mark.extended] if any(part in recipe for part in OTHER_SIZES) else [])
    for recipe in GPU_RECIPES
]
WITH_TORCHS_LAYERS = [
    pytest.param(recipe, ["actor.kernels=torch"], marks=pytest.mark.extended)
    for recipe in ("qwen3.5-35b-a3b-base", "gpt-oss-20b")
]


@pytest.fixture(autouse=True)
def tracing_each_trainer_once(monkeypatch):
    """Recipes that differ only in their servers have the same trainer and row, and so the same trace."""
    trace_fullest = estimate.trace_fullest

    def remembered(run, stages, tokens):
        key = run.trainer, run.hardware.gpu, planned_recomputation(run)
        if repr(key) not in TRACES:
            TRACES[repr(key)] = trace_fullest(run, stages, tokens)
        return TRACES[repr(key)]

    monkeypatch.setattr(estimate, "trace_fullest", remembered)


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "settings"), RECIPES + WITH_TORCHS_LAYERS)
def test_it_passes_the_trace_fits_its_gpu_and_is_within_15_percent_of_the_quick_estimate(plan, recipe, settings):
    config = load_config(recipe, *settings)
    result = plan(recipe, *settings, "--trace", "--json", model=MODELS[config.model.path][0])
    trace = result["trace"]
    stage = result["stages"][trace["stage"]]
    held = stage["weights"] + stage["gradients"] + stage["optimizer"]
    assert result["fits"] and trace["peak_bytes"] + stage["headroom"] < result["gpu_bytes"]
    assert trace["layers"] == result["layers"]
    assert config.actor.kernels in ("auto", trace["layers"])
    assert trace["tokens"] == config.actor.row_tokens
    assert stage["activations"] == pytest.approx(trace["peak_bytes"] - held, rel=0.15)

    run = estimate.checked_run(config)
    assert bool(trace["host_syncs"]) == bool(run.trainer.architecture.experts)  # Only their counts are read back.
    # The roofline counts operations from the model's sizes, and the trace counts those that the trainer runs.
    recomputed = planned_recomputation(run)[trace["stage"]]
    assert row_flops(run, trace["stage"], trace["tokens"], recomputed, 1) == pytest.approx(trace["flops"], rel=0.1)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("Qwen/Qwen3-30B-A3B-Base", "Qwen3-30B-A3B"),
        ("Qwen/Qwen3-8B-Base", "Qwen3-8B-Base"),
        ("Qwen/Qwen3-4B-Base", "Qwen3-4B"),
        ("Qwen/Qwen2.5-7B", "Qwen2.5-7B"),
        ("Qwen/Qwen3.5-35B-A3B-Base", "Qwen3.5-35B-A3B"),
        ("openai/gpt-oss-20b", "gpt-oss-20b"),
    ],
)
def test_those_sizes_are_the_real_configs(shared_data, tmp_path, name, file):
    (tmp_path / "config.json").write_text(json.dumps(MODELS[name][0]))
    ours, real = (vars(read_architecture(path)) for path in (tmp_path, shared_data / f"model_configs/{file}.json"))
    assert {key for key in real if ours[key] != real[key]} <= {"context", "rope", "renormalise_router"}


@pytest.mark.slow
def test_on_torchs_layers_the_30b_keeps_its_launches_and_waits_few(plan):
    model = MODELS["Qwen/Qwen3-30B-A3B-Base"][0]
    result = plan("qwen3-30b-a3b-base", "actor.kernels=torch", "--gpu", "h100", "--trace", "--json", model=model)
    trace = result["trace"]
    assert result["fits"]
    assert trace["launches"] <= 9_000
    assert trace["host_syncs"] <= 48 + result["recomputed"][0]["layers"]
