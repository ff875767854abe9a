"""A base model gets the style and the prompts that suit it, unasked, even though it has a chat template."""

import json

import pytest

from megatron_alive import load_config
from megatron_alive.driver.preflight import quick_checks, settled
from megatron_alive.records.folder import RunFolder
from megatron_alive.records.saved_config import as_it_began, find_changes, write_config
from megatron_alive.standalone.evaluate import open_inputs
from megatron_alive.text import default_prompts

BASE = load_config("base-prompts", "model.path=m").prompts


@pytest.fixture
def opened(tiny, tmp_path):
    def open_run(*settings, for_chat=False):
        model = tiny("qwen3", for_chat=for_chat, max_position_embeddings=32768)
        settings = f"model.path={model}", "data.path=builtin:sample", f"run.dir={tmp_path}", *settings
        return load_config(*settings), quick_checks(load_config(*settings))

    return open_run


def test_a_base_model_gets_examples_in_plain_text_and_a_chat_model_instructions(opened):
    base, chat = (opened(for_chat=for_chat)[1].policy.prompts for for_chat in (False, True))
    assert base.config == BASE and not base.chat
    assert chat.config.solver.template == default_prompts.SOLVER and chat.chat
    assert opened("prompts.style=chat")[1].policy.prompts.config.solver.template == default_prompts.SOLVER


def test_a_prompt_of_the_users_is_kept(opened):
    prompts = opened("prompts.solver.template=Mine: {query}", "prompts.reviewer.max_tokens=99")[1].config.prompts
    assert (prompts.solver.template, prompts.solver.examples) == ("Mine: {query}", ())
    assert prompts.fcp.template == default_prompts.FCP
    assert (prompts.reviewer.examples, prompts.reviewer.max_tokens) == (BASE.reviewer.examples, 99)


def test_a_command_that_never_opens_the_model_finds_those_prompts_in_the_run(opened, tmp_path):
    given, inputs = opened()
    folder = RunFolder(tmp_path)
    write_config(folder, inputs.config, {})
    (folder.checkpoints / "step_000001").mkdir(parents=True)
    assert not find_changes(folder, as_it_began(given, folder), {})


def test_a_job_is_sized_with_those_prompts(opened):
    given, _ = opened()
    assert settled(given).prompts == BASE


def test_it_is_asked_a_benchmark_without_its_chat_template(tiny, tmp_path):
    (tmp_path / "sums.jsonl").write_text(json.dumps({"question": "1 + 1?", "answer": "2"}))
    settings = "eval.benchmarks=[gsm8k]", f"eval.data={{gsm8k: {tmp_path / 'sums.jsonl'}}}"
    inputs = open_inputs(load_config(f"model.path={tiny('qwen3', for_chat=False)}", *settings))
    (prompt,) = inputs.eval_sets["model"][0].prompts
    assert inputs.models["model"].tokenizer.decode(prompt.tolist()) == (
        "Question: 1 + 1?\n\nReason step by step, and put your final answer in \\boxed{}.\n"
        "Answer: Let's think step by step."
    )
