"""No setting with a secret is accepted, and no message repeats one."""

import pytest

from megatron_alive import UserError, load_config

SECRET = "hunter2"


def refusal(*settings):
    with pytest.raises(UserError) as caught:
        load_config("model.path=m", *settings)
    return str(caught.value)


@pytest.mark.parametrize("replay", ["", "earlier"])
@pytest.mark.parametrize(
    "setting",
    [
        "rollout.arguments=[--api-key=hunter2]",
        "rollout.arguments=[--enforce-eager, --hf_token, hunter2]",
        "rollout.arguments=[--api-k, hunter2]",
        "rollout.arguments=[--api-key hunter2]",
        "rollout.arguments=--api-key=hunter2",
        """rollout.arguments=['--model-loader-extra-config={"s3_secret_access_key": "hunter2"}']""",
        "teacher.options={api_token: hunter2}",
        "teacher.options={provider: {byok: [{apiKey: hunter2}]}}",
        "teacher.options={extra_headers: {X-Mine: hunter2}}",
        "teacher.options={api_key: 'hunter2",
        "teacher.options.api_key=hunter2",
        "constructor.options={auth: {user: hunter2}}",
        "teacher=[{api_key: hunter2}]",
        "teacher.url=https://me:hunter2@example.com/v1",
        "teacher.url=me:hunter2@example.com",
        "constructor.url=https://example.com/v1?code=hunter2",
        "constructor.urls=[{a: hunter2}]",
        "teacher.key_variable=hunter2",
        "data.path=https://me:hunter2@example.com/a.jsonl",
        "data.path=s3://me:a/hunter2@bucket/a.jsonl",
        "data.sources=[{path: 'https://example.com/a.jsonl?v=1&X-Amz-Signature=hunter2'}]",
        "model.path=https://hunter2@example.com/model",
        "eval.data={gsm8k: 'https://example.com/a.jsonl?token=hunter2'}",
        "run.steps=https://me:hunter2@example.com",
        "teacher.model=sk-proj-" + "hunter2" * 5,
        "https://me:hunter2@example.com/recipe.yaml",
        "https://me:hunter2@example.com/recipe.yaml?v=1",
    ],
)
def test_a_secret_is_refused_and_not_repeated(setting, replay):
    assert SECRET not in refusal(setting, f"run.replay={replay}")


def test_a_key_that_the_shell_put_into_a_setting_is_named_by_its_variable(monkeypatch):
    key = SECRET.upper() * 3
    monkeypatch.setenv("WANDB_API_KEY", key)
    monkeypatch.setenv("MINE", key[::-1])
    for setting in ("run.wandb", "teacher.key_variable", "prompts.system"):
        message = refusal(f"{setting}={key}")
        assert "the value of WANDB_API_KEY" in message and key not in message
    assert "the value of MINE" in refusal("teacher.key_variable=MINE", f"teacher.model={key[::-1]}")


@pytest.mark.parametrize(
    "setting",
    [
        "rollout.arguments=[--max-num-batched-tokens=8, --tokenizer, a, --ssl-keyfile=b, --hf-token, --enforce-eager]",
        """rollout.arguments=['--hf-overrides={"num_key_value_heads": 2, "num_experts_per_token": 2}']""",
        "teacher.options={max_completion_tokens: 9, prompt_cache_key: a, stop_token_ids: [1], eos_token: b}",
        "teacher.options={response_format: {schema: {properties: {key: {type: string}}}}}",
        "teacher.key_variable=MY_API_KEY",
        "data.path=hf://datasets/owner/name@main",
        "run.dir=runs/sk-learn-baseline-with-a-long-name-2025",
        "prompts.system=The answer key: see http://localhost:80/@me or write to me@example.com. Your password: none.",
    ],
)
def test_what_only_resembles_a_secret_is_accepted(setting):
    load_config("model.path=m", setting)


def test_a_recipes_key_does_not_follow_its_teacher_to_another_host(tmp_path):
    recipe = tmp_path / "mine.yaml"
    recipe.write_text("teacher: {url: 'https://a.example.com/v1', model: m, key_variable: A_KEY}")

    def variable(*settings):
        return load_config("model.path=m", str(recipe), *settings).teacher.key_variable

    assert variable("teacher.url=https://a.example.com/beta") == "A_KEY"
    assert variable("teacher.url=https://b.example.com/v1") == ""
    assert variable("teacher.url=https://b.example.com/v1", "teacher.key_variable=A_KEY") == "A_KEY"
