import shutil

import pytest
from transformers import AutoTokenizer

from megatron_alive import UserError, load_config
from megatron_alive.config.schema import EndpointConfig
from megatron_alive.rollout.endpoint import request_for
from megatron_alive.selfplay.prompts import Prompts
from megatron_alive.text.tokenizer import Tokenizer

SYSTEM = "Answer in {one} word."
SETTINGS = "model.path=m", f"prompts.system={SYSTEM}", "prompts.constructor.template=Pick: {document}"


def build(folder, *settings):
    prompts = Prompts(load_config(*SETTINGS, *settings).prompts, Tokenizer(folder))
    return prompts.build("constructor", document="a b").tolist()


def test_it_is_the_chat_templates_system_turn_and_an_endpoints(tiny):
    turns = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Pick: a b"}]
    expected = AutoTokenizer.from_pretrained(tiny("qwen3")).apply_chat_template(turns, add_generation_prompt=True)
    assert build(tiny("qwen3")) == expected["input_ids"]
    assert request_for(EndpointConfig(), "Pick: a b", SYSTEM)["messages"] == turns


def test_in_the_plain_style_it_stands_first(tiny):
    ids = build(tiny("qwen3"), "prompts.style=plain")
    assert Tokenizer(tiny("qwen3")).decode(ids) == f"{SYSTEM}\n\nPick: a b\n\nResponse:\n"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (
            "{% if messages[0].role == 'system' %}{{ raise_exception('No.') }}{% endif %}{{ messages[0].content }}",
            "refuses",
        ),
        ("{% for turn in messages if turn.role != 'system' %}{{ turn.content }}{% endfor %}", "drops"),
    ],
)
def test_a_template_that_has_no_place_for_it_is_refused(tiny, tmp_path, template, cause):
    folder = shutil.copytree(tiny("qwen3"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(UserError, match=f"{cause} prompts.system"):
        build(folder)
