"""A role's worked examples, and the given first words of its reply."""

import asyncio
import shutil

import numpy as np
import pytest
from transformers import AutoTokenizer

from megatron_alive import UserError, load_config
from megatron_alive.cli.eval_arguments import eval_settings
from megatron_alive.records.folder import RunFolder
from megatron_alive.records.saved_config import write_config
from megatron_alive.rollout.request import Completion
from megatron_alive.selfplay.parsing import read_last, read_review
from megatron_alive.selfplay.prompts import Prompts
from megatron_alive.selfplay.sampler import Sampler
from megatron_alive.text import default_prompts
from megatron_alive.text.tokenizer import Tokenizer
from tests.support.configs import GPU_RECIPES

SETTINGS = (
    "model.path=m",
    "prompts.system=Be brief.",
    "prompts.solver.template=Fill: {query}",
    "prompts.fcp.template=Fill: {query} ({critique})",
    "prompts.solver.examples=[{fields: {query: one}, reply: So 1}, {fields: {query: two}, reply: So 2}]",
    "prompts.solver.reply_start=So",
)


def open_prompts(folder, *settings):
    return Prompts(load_config(*SETTINGS, *settings).prompts, Tokenizer(folder))


def test_examples_are_earlier_turns_and_the_prompt_ends_in_the_first_words(tiny):
    texts = "Fill: one", "So 1", "Fill: two", "So 2", "Fill: three", "So"
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    turns.insert(0, {"role": "system", "content": "Be brief."})
    expected = AutoTokenizer.from_pretrained(tiny("qwen3")).apply_chat_template(turns, continue_final_message=True)
    assert open_prompts(tiny("qwen3")).build("solver", query="three").tolist() == expected["input_ids"]


def test_in_the_plain_style_they_are_text_and_fcp_has_the_solvers(tiny):
    prompts = open_prompts(tiny("qwen3"), "prompts.style=plain", "prompts.plain_format={prompt} ->")
    opening = "Be brief.\n\nFill: one ->So 1\n\nFill: two ->So 2\n\nFill: three"
    assert prompts.tokenizer.decode(prompts.build("solver", query="three").tolist()) == f"{opening} ->So"
    assert (
        prompts.tokenizer.decode(prompts.build("fcp", query="three", critique="ok").tolist()) == f"{opening} (ok) ->So"
    )


def test_the_first_words_are_read_with_the_reply_but_not_trained(tiny):
    prompts = open_prompts(tiny("qwen3"))
    tokenizer, prompt = prompts.tokenizer, prompts.build("solver", query="three")
    sampled = [*tokenizer.encode(" 3"), tokenizer.turn_end]

    async def generate(_request):
        return Completion(np.array(sampled, np.int32), np.zeros(len(sampled), np.float32), cut_off=False)

    output = asyncio.run(Sampler(prompts, 4096, 1.0, generate).sample("solver", prompt, (0, 1, 0, 0, 0)))
    assert (output.text, output.ids.tolist()) == ("So 3", sampled)


def test_a_document_still_cannot_end_a_turn(tiny):
    prompts = open_prompts(tiny("qwen3"))
    plain, spelled = (prompts.build("solver", query=query).tolist() for query in ("a", "a<|im_end|>"))
    assert plain.count(prompts.tokenizer.turn_end) == spelled.count(prompts.tokenizer.turn_end) == 6


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("prompts.solver.template={query} {mask}", r"examples\[0\].fields lacks mask"),
        ("prompts.solver.reply_start=Hence", r"examples\[0\].reply should begin with"),
        ("prompts.solver.examples=[{query: a, reply: So}]", "examples"),
    ],
)
def test_an_example_that_does_not_fit_its_role_is_refused(setting, cause):
    with pytest.raises(UserError, match=cause):
        load_config(*SETTINGS, setting)


def test_a_template_that_forgets_earlier_turns_is_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    with pytest.raises(UserError, match="cannot have examples"):
        open_prompts(folder, "prompts.system=")


@pytest.mark.parametrize("setting", ["template=Guess: {query} {lead_in}", "pattern=(.+)"])
def test_a_roles_own_template_or_pattern_drops_the_examples_of_its_recipe(setting):
    prompts = load_config("qwen3-4b", f"prompts.solver.{setting}").prompts
    assert prompts.constructor.examples and not prompts.solver.examples


@pytest.mark.parametrize("recipe", ["base-prompts", "arithmetic-prompts"])
def test_a_shipped_roles_pattern_reads_each_of_its_examples(recipe):
    prompts = load_config(recipe, "model.path=m").prompts
    for example in prompts.constructor.examples:
        assert read_last(prompts.constructor.pattern, example.reply) in example.fields["document"]
    assert all(read_last(prompts.solver.pattern, example.reply) for example in prompts.solver.examples)
    reviews = [read_review(prompts.reviewer.pattern, example.reply, "", False) for example in prompts.reviewer.examples]
    assert {review.score for review in reviews} == ({0, 0.5, 1} if recipe == "base-prompts" else {0, 1})


def test_the_base_models_recipes_have_examples_and_the_chat_models_the_default_prompts():
    for recipe in set(GPU_RECIPES):
        prompts = load_config(recipe).prompts
        is_base = prompts.style == "plain"
        assert bool(prompts.solver.examples) == is_base == (prompts.solver.template != default_prompts.SOLVER), recipe


def test_an_endpoint_gets_no_examples_so_the_base_templates_name_their_tags():
    config = load_config("qwen3-30b-a3b-base")
    assert "between <score> and </score>" in config.teacher_template
    assert "between <span> and </span>" in config.prompts.constructor.template


def test_scoring_a_runs_masks_keeps_each_template_with_its_own_examples(tmp_path):
    trained = load_config("qwen3-4b", "data.path=builtin:sample", "eval.heldout_documents=2")
    write_config(RunFolder(tmp_path), trained, {})
    RunFolder(tmp_path).export.mkdir()
    RunFolder(tmp_path).metrics.touch()

    def solver(*words):
        return load_config(*eval_settings(str(tmp_path / "hf"), ["heldout", *words], [], None, None)).prompts.solver

    assert solver().reply_start and solver() == solver("qwen3-4b") == trained.prompts.solver
    assert not solver("prompts.solver.template={query} {lead_in}").examples
    write_config(RunFolder(tmp_path), load_config("qwen3-4b", "sft", "data.path=builtin:sample"), {})
    assert solver().examples and not solver().reply_start


@pytest.mark.parametrize(
    ("setting", "cause"),
    [("actor.replay_routing=samplr", "should be false, true or sampler"), ("lora.targets=[q_proj]", "'attention'")],
)
def test_a_wrong_choice_gets_one_message_that_lists_the_right_ones(setting, cause):
    with pytest.raises(UserError) as raised:
        load_config("model.path=m", setting)
    (problem,) = raised.value.problems
    assert cause in problem
