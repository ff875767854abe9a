"""Prompts and responses against `apply_chat_template`, for each kind of tokenizer and of chat template."""

import json
import string
import time
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as Backend
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from megatron_alive.base.errors import UserError
from megatron_alive.config.schema import PromptsConfig
from megatron_alive.evaluation.prompting import QuestionPrompts, usual_template
from megatron_alive.selfplay.prompts import Prompts
from megatron_alive.text.tokenizer import Tokenizer
from tests.support.models import CHAT_TEMPLATE, save_tokenizer

SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
MARKUP = ["<think>", "</think>", "[INST]", "[/INST]"]
ADDED_WORDS = ["    ", "otter"]
TEMPLATES = {
    "chatml": CHAT_TEMPLATE,
    "qwen3": (
        "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}"
        "{% if m.role == 'assistant' %}{{ '<think>\n\n</think>\n\n' + m.content.lstrip('\n') }}"
        "{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}{% endif %}"
    ),
    "llama3": (
        "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
        "{{ m.content | trim }}<|eot_id|>{% endfor %}"
        "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
    ),
    "llama2": (
        "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token + '[INST] ' + m.content.strip() + ' [/INST]' }}"
        "{% else %}{{ ' ' + m.content.strip() + ' ' + eos_token }}{% endif %}{% endfor %}"
    ),
    "mistral": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
        "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
    ),
    "rewriting": (
        "{% for m in messages %}{{ m.role }}: {{ m.content.replace('\n\n', '\n').rstrip() + eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    ),
}
KINDS = ["bytes", "bytes-prefix", "bytes-strip", "first", "first-strip", "always", "never", "legacy", "unigram"]
WORDS = ["the", " the", "tide", " ", "    ", "\n", "\n\n", "\t", "otter", "é", "潮", "<", "|>", ".", "7"]
ordinary = st.lists(st.sampled_from(WORDS), max_size=8).map("".join)
hostile = st.lists(st.sampled_from([*SPECIAL, *MARKUP, "<|im_", "end|>", " ", "the"]), min_size=1).map("".join)


def backend_of(kind):
    if kind.startswith("bytes"):
        letters, merges = sorted(pre_tokenizers.ByteLevel.alphabet()), [("Ġ", "t"), ("h", "e"), ("Ġ", "Ġ")]
        backend = Backend(models.BPE({p: n for n, p in enumerate([*letters, *map("".join, merges)])}, merges))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=kind == "bytes-prefix")
        backend.post_processor, backend.decoder = processors.ByteLevel(trim_offsets=True), decoders.ByteLevel()
        return backend
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁")]
    letters = ["▁", *string.ascii_letters, *string.punctuation, *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces = ["<unk>", "<s>", "</s>", *letters, *map("".join, merges)]
    if kind == "unigram":
        backend = Backend(models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True))
    else:
        backend = Backend(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges, byte_fallback=True))
    if kind == "legacy":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        scheme = kind if kind in ("always", "never") else "first"
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return backend


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """Gives our tokenizer and transformers' own, from one folder."""

    @cache
    def open_both(kind, template):
        backend, strips = backend_of(kind), kind.endswith("strip")
        backend.add_special_tokens([AddedToken(t, lstrip=strips, rstrip=strips, normalized=False) for t in SPECIAL])
        backend.add_tokens([AddedToken(token, normalized=False) for token in MARKUP + ADDED_WORDS])
        saved = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
        saved.chat_template = TEMPLATES[template]
        saved.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
        return Tokenizer(folder), AutoTokenizer.from_pretrained(folder)

    return open_both


def prompts_of(tokenizer, template="{query}", **options):
    return Prompts(PromptsConfig(solver={"template": template}, **{"style": "chat"} | options), tokenizer)


def their_ids(theirs, message, reply=None, **options):
    turns = [{"role": "user", "content": message}]
    if reply is not None:
        turns.append({"role": "assistant", "content": reply})
    return theirs.apply_chat_template(turns, add_generation_prompt=reply is None, return_dict=False, **options)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=100)
@given(st.sampled_from(list(TEMPLATES)), st.sampled_from(["{query}", " Say {query}\n", "{query}{query}"]), ordinary)
def test_a_prompt_of_ordinary_text_has_the_ids_of_transformers(opened, kind, template, wording, text):
    ours, theirs = opened(kind, template)
    assert prompts_of(ours, wording).build("solver", query=text).tolist() == their_ids(
        theirs, wording.format(query=text)
    )


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=60)
@given(st.sampled_from(list(TEMPLATES)), hostile)
def test_a_field_never_becomes_a_control_token_and_keeps_its_text(opened, kind, template, text):
    ours, theirs = opened(kind, template)
    controls = theirs.convert_tokens_to_ids(SPECIAL + MARKUP)
    ids, harmless = prompts_of(ours, "({query})").build("solver", query=text).tolist(), their_ids(theirs, "(§)")
    assert [token for token in ids if token in controls] == [token for token in harmless if token in controls]
    spelled, expected = (theirs.backend_tokenizer.decode(each, skip_special_tokens=False) for each in (ids, harmless))
    assert spelled == expected.replace("§", text)


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_and_its_response_are_the_turns_that_the_template_renders(opened, kind, template):
    ours, theirs = opened(kind, template)
    switched_on = [{"enable_thinking": True}] if template == "qwen3" else []
    for options in ({}, {"enable_thinking": False}, *switched_on):
        prompts = prompts_of(ours, thinking=options.get("enable_thinking"))
        prompt, response = prompts.build("solver", query="Why?").tolist(), prompts.response_ids("solver", "the tide")
        whole = their_ids(theirs, "Why?", "the tide", **options)
        assert response[-1] == ours.turn_end
        assert prompt + response == whole[: len(prompt + response)]
        assert ours.turn_end not in whole[len(prompt + response) :]


def test_a_plain_response_follows_its_prompt_without_a_space(opened):
    ours, theirs = opened("legacy", "chatml")
    prompts = prompts_of(ours, style="plain")
    ids = prompts.build("solver", query="Why?").tolist() + prompts.response_ids("solver", "tides")
    assert ids == theirs.encode("Why?\n\nResponse:\ntides</s>")


@pytest.mark.parametrize("finished_turn", ["<think>\n\n</think>\n\n", ""])
def test_a_response_closes_a_thinking_block_that_the_prompt_opened(tmp_path, finished_turn):
    reply = "{% if m.role == 'assistant' %}" + finished_turn + "{% endif %}{{ m.content }}"
    template = CHAT_TEMPLATE.replace("{{ m.content }}", reply).replace("assistant\n", "assistant\n<think>\n")
    tokenizer = Tokenizer(save_tokenizer(tmp_path, template))
    assert tokenizer.decode(prompts_of(tokenizer).response_ids("solver", "Nine.")) == "\n</think>\n\nNine."


def test_a_benchmarks_question_is_trimmed_as_the_template_trims_it(opened):
    ours, theirs = opened("first", "llama3")
    prompt = QuestionPrompts(prompts_of(ours), usual_template("your final answer"), is_whole=False).build(
        "\n How far?", ()
    )
    message = "\n How far?\n\nReason step by step, and put your final answer in \\boxed{}."
    assert prompt.tolist() == their_ids(theirs, message)


def test_a_template_is_told_the_same_date_on_every_day(tmp_path, monkeypatch):
    dated = "\n{% set form = '%A %-d %b %Y, %H:%M' %}It is {{ strftime_now(form) if strftime_now is defined }}. "
    folder = save_tokenizer(tmp_path, dated + CHAT_TEMPLATE)
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EAST-13")
        time.tzset()
        tokenizer = Tokenizer(folder)
        text = tokenizer.decode(prompts_of(tokenizer).build("solver", query="When?").tolist())
    time.tzset()
    assert text.startswith("\nIt is Friday 26 Jul 2024, 00:00. ")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('Tools are required') }}", "Tools are required"),
        ("{% for m in messages %}", "fails on"),
        ("{{ messages[0].content + 1 }}", "fails on"),
        ("{{ raise_exception('No replies') if messages | length > 1 else messages[0].content }}", "No replies"),
        ({"rag": CHAT_TEMPLATE, "tools": CHAT_TEMPLATE}, "no default"),
        ("{% for part in messages[0].content %}{{ part.text }}{% endfor %}", "message 0 times"),
    ],
)
def test_a_template_that_cannot_be_used_matters_only_in_the_chat_style(tmp_path, template, cause):
    tokenizer = Tokenizer(save_tokenizer(tmp_path, template))
    assert (
        tokenizer.decode(prompts_of(tokenizer, style="plain").build("solver", query="Q").tolist()) == "Q\n\nResponse:\n"
    )
    with pytest.raises(UserError, match=f"(?s){cause}.*prompts.style=plain"):
        prompts_of(tokenizer)


def test_a_document_cannot_steer_the_template(tmp_path):
    steered = (
        "{% if '/quiet' in messages[0].content %}<|endoftext|>{% endif %}"
        "{% if '/fail' in messages[0].content %}{{ raise_exception('no') }}{% endif %}"
    )
    tokenizer = Tokenizer(save_tokenizer(tmp_path, steered + CHAT_TEMPLATE))
    for text in ("/quiet", "/fail"):
        prompt = tokenizer.decode(prompts_of(tokenizer).build("solver", query=text).tolist())
        assert prompt == f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(("ends", "is_known"), [(256, False), (258, True), ([256, 258], True), (None, False)])
def test_a_model_knows_the_turns_end_if_its_config_stops_there(tmp_path, ends, is_known):
    (save_tokenizer(tmp_path) / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    assert Tokenizer(tmp_path).is_for_chat == is_known
