"""Thinking in any family's markers, and the switch for it. The templates are model-written."""

import json

import pytest
from transformers import AutoTokenizer

from megatron_alive import Document
from megatron_alive.base.errors import UserError
from megatron_alive.config.schema import PromptsConfig
from megatron_alive.selfplay.prompts import Prompts
from megatron_alive.text.templates import fill, parse
from megatron_alive.text.thinking import strip_thinking
from megatron_alive.text.tokenizer import Tokenizer
from tests.support.models import CHAT_TEMPLATE, save_tokenizer

# The first six are as in vLLM's reasoning parsers.
MARKERS = [
    ("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>"), ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"), ("<mm:think>", "</mm:think>"),
    ("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    ("◁think▷", "◁/think▷"), ("<thought>", "</thought>"), ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("to=self<|message|>", "<|eom|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
]  # fmt: skip
WITH_EMPTY_BLOCK = CHAT_TEMPLATE.replace(
    "{{ m.content }}", "{% if m.role == 'assistant' %}<think>\n\n</think>\n\n{% endif %}{{ m.content }}"
)
# As in Qwen3.5, the prompt opens the block, and closes it too when thinking is off.
OPENS_THINKING = WITH_EMPTY_BLOCK + (
    "{% if add_generation_prompt %}<think>"
    "{{ '\\n\\n</think>\\n\\n' if enable_thinking is false else '\\n' }}{% endif %}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def prompts_under(folder):
    def open_prompts(template, **settings):
        (folder / "chat_template.jinja").write_text(template)
        return Prompts(PromptsConfig(style="chat", **settings), Tokenizer(folder))

    return open_prompts


def prompting(ending, template=CHAT_TEMPLATE):
    return template + "{% if add_generation_prompt %}" + ending + "{% endif %}"


@pytest.mark.parametrize(("opening", "closing"), MARKERS)
def test_thinking_is_left_out_between_any_familys_markers(prompts_under, opening, closing):
    assert strip_thinking(f"{opening}Three?{closing}Nine.") == "Nine."
    assert strip_thinking(f"{opening}Three?") == ""
    prompts = prompts_under(prompting(opening))
    assert prompts.starts_in_thought("solver")
    assert prompts.tokenizer.decode(prompts.response_ids("solver", "Nine.")) == f"\n{closing}\n\nNine."


def test_words_about_thinking_are_no_markers():
    text = "I [think] that a <thinker> has thoughts: x < think > y."
    assert strip_thinking(text) == text


@pytest.mark.parametrize("is_on", ["thinking", "thinking_mode == 'enabled'", "reasoning_effort != 'none'"])
@pytest.mark.parametrize("thinking", [True, False])
def test_the_switch_works_under_its_other_names(prompts_under, is_on, thinking):
    template = prompting("{% if " + is_on + " %}<think>{% endif %}{# 'disabled' #}")
    assert prompts_under(template, thinking=thinking).starts_in_thought("solver") == thinking


@pytest.mark.parametrize(("template", "thinking"), [(CHAT_TEMPLATE, True), (prompting("<think>"), False)])
def test_a_setting_that_the_template_cannot_follow_is_refused(prompts_under, template, thinking):
    prompts_under(template, thinking=not thinking)
    with pytest.raises(UserError, match=r"prompts\.thinking is .* has no switch"):
        prompts_under(template, thinking=thinking)


@pytest.mark.parametrize("thinking", [None, False])
def test_a_model_that_cannot_think_is_taught_no_empty_block(prompts_under, thinking):
    prompts = prompts_under(WITH_EMPTY_BLOCK, thinking=thinking)
    assert prompts.tokenizer.decode(prompts.response_ids("reviewer", "Sound.")) == "Sound."


def test_a_fixed_questions_target_holds_no_thinking_and_its_question_is_no_output(scripted):
    document = Document("How many? Nine.", "How many?", "<think>Three?</think>Nine.")
    step = scripted(lambda _: "<answer>Nine</answer>", "grpo", "selfplay.solutions_per_task=2", documents=[document])
    assert step.metrics["accuracy"] == 1
    assert step.metrics["rate/cut_off/constructor"] is None


@pytest.mark.parametrize("role", ["solver", "reviewer"])
def test_examples_take_the_tasks_mask(prompts_under, role):
    fields = {"query": "Ice is [MASK].", "target": "cold", "solution": "Cold."}
    example = {"fields": fields | {"mask": "[MASK]"} if role == "solver" else fields, "reply": "So [MASK] is cold."}
    prompts = prompts_under(CHAT_TEMPLATE, **{role: {"template": "{query}", "examples": [example]}})
    text = prompts.tokenizer.decode(prompts.build(role, query="Fire is ___.", mask="___").tolist())
    assert "Ice is ___." in text and "So ___ is cold." in text and "MASK" not in text


def test_a_phrase_that_one_family_uses_as_a_marker_is_plain_words_alone():
    reply = "Here is my thought process:\nSix sevens are 42."
    assert strip_thinking(reply) == reply


@pytest.mark.parametrize(
    ("thinking", "output", "reply"),
    [
        (None, "Three?\n</think>\n\nNine.<|im_end|>", "\n\nNine."),
        (None, "Three?", ""),
        (None, "It says {closer}. Three?", ""),
        (None, "Three?</think>Nine, in {opener} tags.", "Nine, in <think> tags."),
        (False, "Nine, and then {closer}.", "Nine, and then </think>."),
    ],
)
def test_a_thinking_models_markers_count_only_as_control_tokens(prompts_under, thinking, output, reply):
    prompts = prompts_under(OPENS_THINKING, thinking=thinking)
    ids = prompts.tokenizer.encode_pieces(fill(parse(output), {"opener": "<think>", "closer": "</think>"})).tolist()
    assert prompts.read("solver", ids) == (prompts.tokenizer.decode(ids), reply)


@pytest.mark.parametrize("thinking", [None, False])
def test_a_target_after_an_opened_block_is_what_transformers_renders(prompts_under, folder, thinking):
    prompts = prompts_under(OPENS_THINKING, thinking=thinking, solver={"template": "{query}"})
    turns = [{"role": "user", "content": "4 + 5?"}, {"role": "assistant", "content": "Nine."}]
    *expected, _line_break = AutoTokenizer.from_pretrained(folder).apply_chat_template(turns)["input_ids"]
    assert prompts.build("solver", query="4 + 5?").tolist() + prompts.response_ids("solver", "Nine.") == expected


def test_an_effort_is_refused_where_the_template_takes_none(prompts_under):
    with pytest.raises(UserError, match=r"prompts\.thinking is low, but .* takes no reasoning effort"):
        prompts_under(OPENS_THINKING, thinking="low")


@pytest.mark.parametrize("is_multimodal", [True, False])
@pytest.mark.parametrize(("own_end", "is_for_chat"), [("<|im_end|>", True), ("<|endoftext|>", False)])
def test_only_its_tokenizer_tells_a_qwen3_5_from_its_base(tmp_path, is_multimodal, own_end, is_for_chat):
    AutoTokenizer.from_pretrained(save_tokenizer(tmp_path, OPENS_THINKING), eos_token=own_end).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    text = {"model_type": "qwen3_5_text", "eos_token_id": 256}
    config = {"model_type": "qwen3_5", "text_config": text} if is_multimodal else text
    (tmp_path / "config.json").write_text(json.dumps(config))

    prompts = Prompts(PromptsConfig(), Tokenizer(tmp_path))
    assert prompts.chat == is_for_chat
    assert prompts.tokenizer.stop_ids == (256, 258)
    assert prompts.end_ids == ({256, 258} if is_for_chat else {256})
