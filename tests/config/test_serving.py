"""What the servers may be asked for. test_gpu_command.py shows that vLLM reads each spelling here as we do."""

import json

import pytest

from megatron_alive import load_config
from megatron_alive.base.errors import UserError
from megatron_alive.config.layout import server_problems
from megatron_alive.config.serving import device_problems, has_whole_experts, speculation, uncorrected_problems
from megatron_alive.evaluation.answer_keys import own_serving
from megatron_alive.plan.shipped_models import SHIPPED_MODELS

MOE, HYBRID, DENSE = "Qwen/Qwen3-30B-A3B-Base", "Qwen/Qwen3.5-35B-A3B-Base", "Qwen/Qwen3-8B-Base"
FP8 = "rollout.quantization=fp8"
NGRAM = {"method": "ngram", "num_speculative_tokens": 3}
LOSSY = NGRAM | {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2}
DOTTED = ["-sc.method=ngram", "-sc.num_speculative_tokens=3", "-sc.synthetic_acceptance_length=2"]
LOSSY_SPELLINGS = [
    ["--speculative-config", json.dumps(LOSSY)],
    [f"--speculative_config={json.dumps(LOSSY).replace('rejection_sample_', 'rejection-sample-')}"],
    ["--speculative-c", json.dumps(LOSSY).replace('synthetic"', '\\u0073ynthetic"')],
    ["-sc", json.dumps(LOSSY)],
    [*DOTTED, "-sc.rejection_sample_method", "synthetic"],
    [*DOTTED, '-sc.rejection-sample-method="synthetic"'],
    [
        "--spec-met=ngram",
        "--spec_tokens",
        "3",
        "--specul.rejection_sample_method=synthetic",
        "--specul.synthetic_acceptance_length=2",
    ],
]
QUANTISING_SPELLINGS = [
    ["-q", "fp8_per_block"],
    ["-qfp8_per_block"],
    ["--quantization=fp8_per_tensor"],
    ["--quantization_config.linear", "fp8_per_block"],
    ["--kv_cache_dtype", "fp8"],
    ["--kv-cache-dtype=fp8_e4m3"],
]


def with_arguments(arguments, *settings):
    return load_config("model.path=m", f"rollout.arguments={json.dumps(arguments)}", *settings)


@pytest.mark.parametrize(
    "arguments", [*LOSSY_SPELLINGS, ["-sc", json.dumps(NGRAM | {"rejection_sample_method": "fly"})]]
)
def test_lossy_speculation_is_refused_however_it_is_spelled(arguments):
    with pytest.raises(UserError, match="lossy speculative decoding"):
        with_arguments(arguments)


@pytest.mark.parametrize(
    ("arguments", "setting", "cause"),
    [
        (["--spec-method", "mtp"], "run.seed=0", "not by the method ngram"),
        (["-sc", '{"model": "a/draft"}'], "run.seed=0", "not by the method ngram"),
        (["-sc", "{broken"], "run.seed=0", "not by the method ngram"),
        (["-sc.prompt_lookup_min=2"], "rollout.speculative_tokens=2", "Keep one"),
        (["--spec-method=ngram"], "run.seed=0", "whole num_speculative_tokens"),
        (["--spec-method=ngram", "-sc.num_speculative_tokens=x"], "run.seed=0", "whole num_speculative_tokens"),
        (["--config", "lossy.yaml"], "run.seed=0", "neither checked nor stored"),
        (["--quantization", "mxfp4"], FP8, "Keep the setting"),
    ],
)
def test_draft_models_files_of_options_and_a_second_way_to_ask_are_refused(arguments, setting, cause):
    with pytest.raises(UserError, match=cause):
        with_arguments(arguments, setting)


def test_ngrams_may_be_tuned_by_vllms_own_options_but_need_a_gpu():
    tuned = NGRAM | {"prompt_lookup_min": 2, "rejection_sample_method": "block"}
    config = with_arguments(["--seed", "1", "--speculative-config", json.dumps(tuned), "--specialize-active-lora"])
    assert speculation(config.rollout) == tuned
    assert not list(device_problems(config, on_gpu=True))
    assert "only on a GPU" in next(device_problems(config, on_gpu=False))


@pytest.mark.parametrize("arguments", QUANTISING_SPELLINGS)
def test_a_server_that_quantises_by_its_arguments_needs_importance_weights(arguments):
    assert "objective.importance_weights=true" in next(uncorrected_problems(with_arguments(arguments)))
    assert not list(uncorrected_problems(with_arguments(arguments, "objective.importance_weights=true")))


def test_other_options_of_the_cache_need_none_and_fp8_brings_its_own():
    harmless = ["--kv-cache-dtype", "auto", "--kv-cache-dtype-skip-layers", "0", "--kv-cache-memory-bytes=1"]
    assert not list(uncorrected_problems(with_arguments(harmless)))
    assert not list(uncorrected_problems(with_arguments(["--kv-cache-dtype=fp8"], FP8)))


def test_a_replay_of_an_fp8_run_weighs_its_samples_too_and_does_not_call_the_setting_unused(capsys):
    assert load_config("model.path=m", FP8, "run.replay=recorded").always_weighs_importance
    assert "no effect" not in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("model", "tensor", "settings", "cause"),
    [
        (MOE, 2, [FP8], None),
        (MOE, 8, [FP8], None),
        (MOE, 4, [FP8, "rollout.expert_parallel=false"], "cuts the experts' width of 768 within one. Lower it, or set"),
        (HYBRID, 8, [FP8], "cuts the shared expert's width of 512 within one. Lower it."),
        ("openai/gpt-oss-20b", 1, [FP8], "stale"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 1, [FP8], "hidden size is 576"),
        (DENSE, 2, ["rollout.expert_parallel=true"], "dense"),
        (DENSE, 2, ["rollout.arguments=[-ep]"], "dense"),
        (MOE, 3, ["rollout.expert_parallel=true"], "does not divide the 128 experts"),
        (MOE, 2, ["rollout.speculative_tokens=2"], None),
        (HYBRID, 2, ["rollout.speculative_tokens=2"], "delta nets"),
        (HYBRID, 2, ["rollout.arguments=[--spec-method=ngram, --spec-tokens=2]"], "delta nets"),
    ],
)
def test_what_a_model_cannot_be_served_with_is_refused_by_its_config_alone(model, tensor, settings, cause):
    rollout = load_config("model.path=m", *settings, warns=False).rollout
    problems = " ".join(server_problems(tensor, SHIPPED_MODELS[model], rollout))
    assert cause in problems if cause else not problems


def test_fp8_spreads_experts_only_where_a_slice_would_cut_a_block():
    plain, fp8 = (load_config("model.path=m", *settings).rollout for settings in ([], [FP8]))
    assert [has_whole_experts(tensor, SHIPPED_MODELS[MOE], fp8) for tensor in (1, 2, 4)] == [False, False, True]
    assert not has_whole_experts(4, SHIPPED_MODELS[MOE], plain)


def test_on_a_gpu_fp8_needs_bfloat16():
    config = load_config("model.path=m", FP8, "model.dtype=float32")
    assert "model.dtype=bfloat16" in next(device_problems(config, on_gpu=True))
    assert not list(device_problems(config, on_gpu=False))


def test_stored_answers_are_known_by_their_servers_quantisation():
    plain, fp8 = (load_config("model.path=m", *settings) for settings in ([], [FP8]))
    assert own_serving(fp8.model, fp8.rollout) == own_serving(plain.model, plain.rollout) | {"quantization": "fp8"}


def test_a_share_of_accepted_guesses_has_no_effect_without_guesses(capsys):
    for tokens in (0, 2):
        load_config("model.path=m", "plan.accepted_share=0.3", f"rollout.speculative_tokens={tokens}")
        assert ("plan.accepted_share has no effect" in "".join(capsys.readouterr())) == (tokens == 0)
