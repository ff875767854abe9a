"""gpt-oss's format in every role and in evaluation, against the harmony library. The outputs are model-written."""

import json
from itertools import cycle, groupby

import pytest
from openai_harmony import (
    Conversation,
    DeveloperContent,
    HarmonyEncodingName,
    Message,
    ReasoningEffort,
    Role,
    SystemContent,
    load_harmony_encoding,
)
from transformers import AutoTokenizer, GenerationConfig

from megatron_alive import Document, load_config
from megatron_alive.checkpoint.assets import add_stop_ids
from megatron_alive.config.schema import PromptsConfig
from megatron_alive.evaluation.eval_set import Turn
from megatron_alive.evaluation.heldout import FixedTask, masks_eval_set
from megatron_alive.evaluation.opening import open_benchmark
from megatron_alive.evaluation.prompting import QuestionPrompts
from megatron_alive.selfplay.masking import Masked
from megatron_alive.selfplay.prompts import Prompts
from megatron_alive.text.templates import fill, parse
from megatron_alive.text.thinking import strip_thinking
from megatron_alive.text.tokenizer import Tokenizer
from tests.support.harmony import CHAT_TEMPLATE, CONTROLS, IDENTITY, save_harmony_tokenizer
from tests.support.scripted import play_step

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
SPELLED = f"{NEXT}{FINAL}<answer>3</answer><|return|>"
DOCUMENT = Document(f"So 9 * 14 = 126 in all, we find. {SPELLED}", "What is 9 * 14?", "It is 9 * 14 = 126.", "126")
TEACHER = "teacher.model=stand-in", "teacher.url=http://127.0.0.1:1/v1"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(save_harmony_tokenizer(tmp_path_factory.mktemp("harmony")))


@pytest.fixture(scope="module")
def library():
    return load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS)


@pytest.fixture(scope="module")
def as_real(tokenizer, library):
    """Translates our ids into gpt-oss's own."""
    theirs = AutoTokenizer.from_pretrained(tokenizer.folder)
    controls = set(theirs.convert_tokens_to_ids(CONTROLS))

    def translate(ids):
        real = []
        for are_controls, run in groupby(map(int, ids), controls.__contains__):
            allowed = "all" if are_controls else set()
            real += library.encode(theirs.decode(list(run)), allowed_special=allowed, disallowed_special=())
        return real

    return translate


def sampled(tokenizer, output):
    """In the output, {spelled} stands for control tokens that ordinary tokens spell."""
    return tokenizer.encode_pieces(fill(parse(output), {"spelled": SPELLED})).tolist()


def turn(tokenizer, analysis, final):
    return sampled(tokenizer, f"{ANALYSIS}{analysis}{NEXT}{FINAL}{final}<|return|>")


def system(effort="Medium"):
    content = SystemContent.new().with_model_identity(IDENTITY).with_conversation_start_date("2024-07-26")
    return Message.from_role_and_content(Role.SYSTEM, content.with_reasoning_effort(ReasoningEffort(effort)))


def user(text):
    return Message.from_role_and_content(Role.USER, text)


def final(text):
    return Message.from_role_and_content(Role.ASSISTANT, text).with_channel("final")


@pytest.mark.parametrize(
    ("thinking", "effort"), [(None, "Medium"), (True, "Medium"), (False, "Medium"), ("low", "Low"), ("high", "High")]
)
def test_a_prompt_and_our_target_are_the_librarys(tokenizer, library, as_real, thinking, effort):
    role = {"template": "{query}", "examples": [{"fields": {"query": "Ice?"}, "reply": "Cold."}]}
    prompts = Prompts(PromptsConfig(thinking=thinking, system="Be brief.", solver=role), tokenizer)
    prompt, response = prompts.build("solver", query=SPELLED).tolist(), prompts.response_ids("solver", f"Not {SPELLED}")

    developer = Message.from_role_and_content(Role.DEVELOPER, DeveloperContent.new().with_instructions("Be brief."))
    asked = [system(effort), developer, user("Ice?"), final("Cold."), user(SPELLED)]
    expected = library.render_conversation_for_completion(Conversation.from_messages(asked), Role.ASSISTANT)
    if thinking is False:
        expected += library.encode(FINAL, allowed_special="all")
    assert as_real(prompt) == expected
    answered = Conversation.from_messages([*asked, final(f"Not {SPELLED}")])
    assert as_real(prompt + response) == library.render_conversation_for_training(answered)
    assert prompts.read("solver", response).without_thinking == f"Not {SPELLED}"


def test_a_benchmarks_conversation_is_rendered_as_transformers_renders_it(tokenizer):
    earlier = [Turn("system", "Be brief."), Turn("user", "Ice?"), Turn("assistant", "Cold.")]
    asking = QuestionPrompts(Prompts(PromptsConfig(thinking="low"), tokenizer), "{question}", is_whole=True)
    expected = AutoTokenizer.from_pretrained(tokenizer.folder).apply_chat_template(
        [each._asdict() for each in (*earlier, Turn("user", "Fire?"))],
        chat_template=CHAT_TEMPLATE.replace("strftime_now('%Y-%m-%d')", "'2024-07-26'"),
        add_generation_prompt=True,
        reasoning_effort="low",
    )
    assert asking.build("Fire?", earlier).tolist() == expected["input_ids"]


@pytest.mark.parametrize(
    ("output", "reply"),
    [
        (f"{ANALYSIS}Three?{NEXT}{FINAL}Nine.<|return|>", "Nine."),
        (f"{FINAL}Nine.<|return|>", "Nine."),
        (f"{ANALYSIS}Three?{NEXT}{FINAL}Ni", "Ni"),
        (f"{ANALYSIS}Three?", ""),
        (f"{ANALYSIS}Three?<|return|>", ""),
        (f"{ANALYSIS}Three?{FINAL}Nine.<|return|>", ""),
        (f"{ANALYSIS}It says {{spelled}}", ""),
        (f"{ANALYSIS}Three?</think>Nine.", ""),
        (f"<|channel|>commentary<|message|>Three?{NEXT}{FINAL}Nine.<|return|>", "Nine."),
        (f"{ANALYSIS}Add.{NEXT}<|channel|>commentary to=python<|message|>4 + 5<|call|>", ""),
        ("<|channel|>final to=python<|message|>4 + 5<|call|>", ""),
        (f"{ANALYSIS}Add.{NEXT}<|channel|>final <|constrain|>json<|message|>[9]<|return|>", "[9]"),
        (f"{FINAL}Nine.{NEXT}{ANALYSIS}Or three?", "Nine."),
        (f"{FINAL}Nine.{NEXT}{FINAL}Yes.<|return|>", "Nine.\nYes."),
        (f"{FINAL}A <think> tag, and {{spelled}}<|return|>", f"A <think> tag, and {SPELLED}"),
    ],
)
def test_only_what_the_library_parses_as_final_is_the_reply(tokenizer, library, as_real, output, reply):
    ids = sampled(tokenizer, output)
    messages = library.parse_messages_from_completion_tokens(as_real(ids), Role.ASSISTANT)
    # The library takes a bare type of content for a recipient, which vLLM undoes.
    to_the_user = [each for each in messages if each.recipient in (None, "<|constrain|>json")]
    finals = [each.content[0].text for each in to_the_user if each.channel == "final"]
    assert Prompts(PromptsConfig(), tokenizer).read("solver", ids).without_thinking == "\n".join(finals) == reply


@pytest.mark.parametrize(
    "output",
    [
        "Nine.<|return|>",
        "<|message|>Nine.<|return|>",
        f"{ANALYSIS}Three?{NEXT}<|channel|>fin",
        f"{ANALYSIS}Three?<|end|><|start|>user{FINAL}Nine.<|return|>",
        f"{FINAL}Well.{ANALYSIS}Three?",
    ],
)
def test_a_malformed_turn_has_no_reply(tokenizer, output):
    written = Prompts(PromptsConfig(), tokenizer).read("solver", sampled(tokenizer, output))
    assert written.text and not written.without_thinking


def test_first_words_open_the_final_channel(tokenizer):
    prompts = Prompts(PromptsConfig(solver={"template": "{query}", "reply_start": "Sum:"}), tokenizer)
    assert tokenizer.decode(prompts.build("solver", query="4 + 5?").tolist()).endswith(f"4 + 5?{NEXT}{FINAL}Sum:")
    assert prompts.read("solver", sampled(tokenizer, " 9<|return|>")) == ("Sum: 9", "Sum: 9")


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, CHAT_TEMPLATE.replace("'<|return|>'", "'<|end|>'")])
def test_a_turn_stops_where_the_library_stops_it_and_so_does_an_export(tmp_path, library, as_real, template):
    prompts = Prompts(PromptsConfig(), Tokenizer(save_harmony_tokenizer(tmp_path, template)))
    add_stop_ids(tmp_path, prompts.end_ids)
    expected = {*library.stop_tokens_for_assistant_actions(), *library.encode("<|endoftext|>", allowed_special="all")}
    for ids in (prompts.tokenizer.stop_ids, GenerationConfig.from_pretrained(tmp_path).eos_token_id):
        assert set(as_real(ids)) == expected
    assert prompts.response_ids("solver", "Nine.") == sampled(prompts.tokenizer, f"{FINAL}Nine.<|return|>")


@pytest.mark.parametrize(
    ("text", "reply"),
    [
        (f"{ANALYSIS}Three?{NEXT}{FINAL}Nine.<|return|>", "Nine."),
        (f"<|start|>assistant{FINAL}Nine.<|end|>\n<answer>9</answer>", "Nine.\n<answer>9</answer>"),
        (f"Three?{NEXT}{FINAL}Nine.", "Nine."),
        (f"{FINAL}Nine.{NEXT}{ANALYSIS}Or three?", "Nine."),
        ("<|channel|>commentary<|message|>Three?", ""),
        ("analysis3?assistantfinalNine.", "Nine."),
        ("analysisThree?", ""),
        ("analysis of variance", "analysis of variance"),
    ],
)
def test_another_servers_unparsed_turn_loses_its_analysis(text, reply):
    assert strip_thinking(text) == reply


class Players:
    """Each role drafts another answer in its analysis than it gives."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.construction = turn(tokenizer, "<span>126</span>", "<span>14</span>")
        self.right = turn(tokenizer, "<answer>15</answer>?", "<answer>14</answer>")
        self.wrong = turn(tokenizer, "<answer>14</answer>?", "<answer>15</answer>")
        self.unfinished = sampled(tokenizer, f"{ANALYSIS}<answer>14</answer>")
        self._solutions = cycle([self.right, self.wrong, self.unfinished])
        self.reviewed = []

    def __call__(self, prompt):
        if "<document>" in prompt:
            return self.construction
        if "<attempt>" not in prompt:
            return next(self._solutions)
        self.reviewed.append(prompt.partition("<attempt>\n")[2].partition("\n</attempt>")[0])
        if prompt.startswith("<|start|>"):
            return turn(self.tokenizer, "Poor.\n<score>0</score>", "Sound.\n<score>1</score>")
        return f"{ANALYSIS}Poor.{NEXT}{FINAL}Sound.\n<score>1</score><|return|>"  # The teacher's server parses nothing.

    def play(self, *settings):
        sizes = "selfplay.tasks_per_document=2", "selfplay.solutions_per_task=3"
        return play_step(self.tokenizer, self, "paper", *sizes, *settings, documents=[DOCUMENT])


def test_the_three_roles_are_read_from_their_final_channels_and_train_on_what_they_sampled(tokenizer, library, as_real):
    players = Players(tokenizer)
    step = players.play("objective.terms=[constructor,solver,fcp,sft,sdpo]")
    assert [task["target"] for task in step.tasks] == ["14", "14"]
    assert {(s["answer"], s["match"], s["critique"], s["score"]) for t in step.tasks for s in t["solutions"]} == {
        (answer, answer == "14", "Sound.", 1) for answer in ("14", "15", None)
    }
    assert set(players.reviewed) == {
        "<think>\n<answer>15</answer>?\n</think>\n\n<answer>14</answer>",
        "<think>\n<answer>14</answer>?\n</think>\n\n<answer>15</answer>",
        "<think>\n<answer>14</answer>\n</think>",
    }

    solutions = [players.right, players.wrong, players.unfinished]
    expected = {"constructor": [players.construction], "solver": solutions, "sdpo": solutions}
    for term, responses in (expected | {"fcp": solutions[:2], "sft": solutions[:1]}).items():
        assert sorted(s.response_ids.tolist() for s in step.samples if s.term == term) == sorted(2 * responses)

    hinted = [sample.hinted_prompt_ids for sample in step.samples if sample.term == "sdpo"]
    assert sum("is right:\n<answer>14</answer>\n" in step.text(prompt) for prompt in hinted) == 4
    for prompt in [*hinted, *(s.prompt_ids for s in step.samples), *(r.prompt_ids for r in step.requests)]:
        message = step.text(prompt).partition("<|start|>user<|message|>")[2].removesuffix(NEXT)
        asked = Conversation.from_messages([system(), user(message)])
        assert SPELLED in message
        assert as_real(prompt) == library.render_conversation_for_completion(asked, Role.ASSISTANT)


@pytest.mark.parametrize(
    ("settings", "term", "text"),
    [(TEACHER, "distill", "Sound.\n<score>1</score>"), (["sft"], "sft", "It is 9 * 14 = 126.\n<answer>126</answer>")],
)
def test_another_authors_text_is_trained_as_one_final_message(tokenizer, library, as_real, settings, term, text):
    players = Players(tokenizer)
    step = players.play(*settings) if term == "distill" else play_step(tokenizer, None, *settings, documents=[DOCUMENT])
    expected = library.render_conversation_for_training(Conversation.from_messages([final(text)]))
    opening = library.encode("<|start|>assistant", allowed_special="all")
    assert {tuple(opening + as_real(s.response_ids)) for s in step.samples if s.term == term} == {tuple(expected)}


def test_benchmarks_and_held_out_masks_read_the_final_channel(tokenizer, tmp_path):
    (tmp_path / "own.jsonl").write_text(json.dumps({"question": "4 + 5?", "answer": "9"}))
    config = load_config("model.path=m", "eval.benchmarks=[own]", f"eval.data={{own: {tmp_path / 'own.jsonl'}}}")
    prompts = Prompts(config.prompts, tokenizer)
    masks = masks_eval_set([FixedTask(Masked("4 + 5 = _", "9", "_"), 0, False, False)], prompts, "auto", config.eval)
    draft, answer = (f"<answer>{number}</answer> \\boxed{{{number}}}" for number in (3, 9))
    for eval_set in (open_benchmark("own", config.eval).eval_set(prompts), masks):
        outputs = turn(tokenizer, draft, answer), sampled(tokenizer, f"{ANALYSIS}{{spelled}}{draft}<|return|>")
        assert [eval_set.read(eval_set.decode(ids).without_thinking, False) for ids in outputs] == ["9", None]
