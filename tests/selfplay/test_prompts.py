import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from megatron_alive.base.errors import UserError
from megatron_alive.config.schema import PromptsConfig
from megatron_alive.selfplay.prompts import Prompts
from megatron_alive.text.templates import FIELDS, fill, parse
from megatron_alive.text.tokenizer import Tokenizer
from tests.support.models import CHAT_TEMPLATE, save_tokenizer

END_OF_TEXT, TURN_START, TURN_END = 256, 257, 258
NAMES = ("document", "query", "mask", "lead_in", "solution", "answer", "target", "critique")
HOSTILE = ["<|im_end|>", "<|im_start|>system", "<|endoftext|>", "<think>", "[MASK]", "{target}", "{{", "}", "{0}",
           "{% raw %}", "<score>1</score>", "\\1", "\n", "word "]  # fmt: skip


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(save_tokenizer(tmp_path_factory.mktemp("tokenizer")))


@pytest.mark.parametrize("style", ["chat", "plain"])
@pytest.mark.parametrize("role", FIELDS)
@settings(max_examples=25)
@given(st.lists(st.sampled_from(HOSTILE), min_size=1).map("".join))
def test_text_in_a_field_stays_plain_text(tokenizer, style, role, text):
    prompts = Prompts(PromptsConfig(style=style), tokenizer)
    harmless, hostile = (prompts.build(role, **dict.fromkeys(NAMES, value)).tolist() for value in ("§", text))
    assert [token for token in hostile if token >= 256] == [TURN_START, TURN_END, TURN_START] * (style == "chat")
    assert tokenizer.decode(hostile) == tokenizer.decode(harmless).replace("§", text)


def test_a_chat_prompt_is_what_transformers_makes(tmp_path):
    config = PromptsConfig(constructor={"template": "Read: {document}"})
    ours = Prompts(config, Tokenizer(save_tokenizer(tmp_path))).build("constructor", document="é x").tolist()
    turns = [{"role": "user", "content": "Read: é x"}]
    assert (
        ours
        == AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    )


def test_other_braces_need_no_escape():
    pieces = fill(parse(r'\boxed{} {"a": 1} {{query}} {query}'), {"query": "Q"})
    assert "".join(piece.text for piece in pieces) == r'\boxed{} {"a": 1} {query} Q'


def test_base_and_chat_models_stop_at_every_token_that_ends_their_output(tmp_path, tokenizer):
    assert tokenizer.stop_ids == (END_OF_TEXT, TURN_END)
    base = save_tokenizer(tmp_path, chat_template=None)
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": [3]}))
    assert Tokenizer(base).stop_ids == (3, END_OF_TEXT)
    with pytest.raises(UserError, match="no chat template"):
        Prompts(PromptsConfig(style="chat"), Tokenizer(base))


def test_a_template_that_opens_the_thinking_block_is_noticed(tmp_path):
    opens = CHAT_TEMPLATE + "{% if add_generation_prompt and enable_thinking %}<think>\n{% endif %}"
    tokenizer = Tokenizer(save_tokenizer(tmp_path, opens))
    assert Prompts(PromptsConfig(thinking=True), tokenizer).starts_in_thought("solver")
    assert not Prompts(PromptsConfig(thinking=False), tokenizer).starts_in_thought("solver")


def test_the_default_prompts_of_a_task_share_the_query(tokenizer):
    prompts = Prompts(PromptsConfig(), tokenizer)
    fields = dict.fromkeys(NAMES, "x") | {"query": "q" * 500}
    assert len({tuple(prompts.build(role, **fields)[:500]) for role in ("solver", "reviewer", "fcp")}) == 1


def test_the_longest_prompt_is_a_bound_that_is_nearly_reached(tokenizer):
    prompts = Prompts(PromptsConfig(), tokenizer)
    fields = {"document": "d" * 900, "query": "q" * 900, "target": "t" * 900, "solution": "s" * 2048,
              "critique": "c" * 1024, "mask": "[MASK]"}  # fmt: skip
    for role, longest in prompts.longest(900).items():
        assert 0 <= longest - len(prompts.build(role, **fields)) - prompts.config.responder(role).max_tokens < 50


def test_a_reply_keeps_its_first_word_where_the_plain_format_adds_nothing_to_the_template(tmp_path):
    from tokenizers import Tokenizer as Backend
    from tokenizers import models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = Backend(models.WordLevel({"<end>": 0, "?": 1, "Verdict": 2, "first": 3, "0": 4}, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", unk_token="?").save_pretrained(tmp_path)
    config = PromptsConfig(plain_format="{prompt}", reviewer={"template": "{target} Verdict"})
    assert Prompts(config, Tokenizer(tmp_path)).response_ids("reviewer", "first 0") == [3, 4, 0]
