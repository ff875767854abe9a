"""What each term of each shipped recipe trains on, decoded and compared with text that is written out here.

The documents and the outputs are model-written.
"""

from dataclasses import dataclass
from itertools import cycle

import pytest

from megatron_alive import Document, load_config
from megatron_alive.config.recipes import shipped_recipes
from megatron_alive.config.variants import resolve
from megatron_alive.selfplay.parsing import read_last
from megatron_alive.text.templates import Piece
from megatron_alive.text.tokenizer import Tokenizer
from tests.support.configs import EXPERIMENTS
from tests.support.harmony import save_harmony_tokenizer
from tests.support.models import save_tokenizer
from tests.support.scripted import play_step

DOCUMENT = Document("So 9 * 14 = 126 in all, we find.", "What is 9 * 14?", "It is 9 * 14 = 126.", "126")
TEACHER = "teacher.model=stand-in", "teacher.url=http://127.0.0.1:1/v1"
CHAT_END, PLAIN_END = "<|im_end|>", "<|endoftext|>"
ASSISTANT = "<|im_end|>\n<|im_start|>assistant\n"


@dataclass(frozen=True)
class Texts:
    """For each term, how its prompt ends and its response. The solver's and FCP's response is the wrong solution."""

    constructor: tuple[str, str]
    solver: tuple[str, str]
    right_solution: str
    review: tuple[str, str]  # how the prompt for the wrong solution's review ends, and what the policy or teacher says
    fcp: str
    distilled: str


SOLVE = (
    "<passage>\nSo 9 * [MASK] = 126 in all, we find.\n</passage>\n\nA span of the passage above has been replaced by "
    "[MASK] wherever it occurred.\n\nWork out the hidden span. Reason step by step from what the passage says, and "
    "only then give the exact missing text, and nothing else, between <answer> and </answer>."
)
BASE_SOLVE = (
    "<answer>barges</answer>\n\nPassage:\nSo 9 * [MASK] = 126 in all, we find.\n\n"
    "Work out step by step the text that [MASK] hides, then give it between <answer> and </answer>."
)
REVIEW = "The division gives 14, not 15.\n<score>0.5</score>"
TEXTS = {
    "default": Texts(
        (f"stands in the document, between <span> and </span>.{ASSISTANT}", "Divide. <span>14</span>"),
        (SOLVE + ASSISTANT, "Divide. <answer>15</answer>"),
        "Divide. <answer>14</answer>",
        (f"reasoning that is wrong throughout.{ASSISTANT}", REVIEW),
        f"{SOLVE}\n\nWrite the solution that would receive this review:\n"
        f"<review>\nThe division gives [MASK], not [MASK].\n</review>{ASSISTANT}",
        REVIEW + CHAT_END,
    ),
    "base-prompts": Texts(
        (
            "<span>his nephew</span>\n\nPassage:\nSo 9 * 14 = 126 in all, we find.\n\nChoose a short span that a "
            'reader could work out from the rest. Say how, then copy it between <span> and </span>.\n\nResponse:\nIn "',
            '9 * 14" I hide <span>14</span>',
        ),
        (f"{BASE_SOLVE}\n\nResponse:\nStep 1.", " Divide.\n<answer>15</answer>"),
        " Divide.\n<answer>14</answer>",
        ("with partial credit for sound steps.\n\nResponse:\n", REVIEW),
        f"{BASE_SOLVE}\nWrite the solution that would get this review: The division gives [MASK], not [MASK].\n\n"
        "Response:\nStep 1.",
        REVIEW + PLAIN_END,
    ),
    "arithmetic-prompts": Texts(
        (f"So 9 * 14 = 126 in all, we find.\n\nCopy the result of any one step.{ASSISTANT}Result of step", " 1: 14"),
        (f"So 9 * [X] = 126 in all, we find.\n\nWhich calculation gives [X]?{ASSISTANT}Calculation:", " 126/9 = 15"),
        " 126/9 = 14",
        (f" equal to 14?{ASSISTANT}", "15 is not 14. Score: 0"),
        f"we find.\n\nWhich calculation gives [X]? The review will be: [X] is not [X].{ASSISTANT}Calculation:",
        "15 is not 14. Score: 0" + CHAT_END,
    ),
    "equations": Texts(
        ("Hide the number 26\n\nQ: So 9 * 14 = 126 in all, we find.\nHide the number", " 14\n"),
        ("A: x = 9 + 4 = 13\n\nQ: So 9 * x = 126 in all, we find.\nA: x =", " 126 / 9 = 15\n"),
        " 126 / 9 = 14\n",
        ("\nRight answer: 14\nReview:", " 15 is off. Score: 0"),
        "A: x = 9 + 4 = 13\n\nQ: So 9 * x = 126 in all, we find.\nReview: x is off.\nA: x =",
        " 15 is off. Score: 0" + PLAIN_END,
    ),
    "quickstart": Texts(
        ("Key word: warm\n\nText: So 9 * 14 = 126 in all, we find.\nKey word:", " 14\n"),
        ("Hens lay eggs,\n\nText: So 9 * ____ = 126 in all, we find.\nCompleted: So 9 *", " 15 ="),
        " 14 =",
        ("\nReview:", " It is 14, not 15.\nScore: 0.5"),
        "Text: So 9 * ____ = 126 in all, we find.\nReview: It is ____, not ____.\nCompleted: So 9 *",
        " It is 14, not 15.\nScore: 0.5" + PLAIN_END,
    ),
}


def in_harmony(texts):
    def asked(ending):
        return ending.replace(ASSISTANT, "<|end|><|start|>assistant")

    def turn(reply):
        return f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>{reply}<|return|>"

    roles = texts.constructor, texts.solver, texts.review
    constructor, solver, review = ((asked(ending), turn(reply)) for ending, reply in roles)
    distilled = f"<|channel|>final<|message|>{REVIEW}<|return|>"
    return Texts(constructor, solver, turn(texts.right_solution), review, asked(texts.fcp), distilled)


TEXTS["gpt-oss-20b"] = in_harmony(TEXTS["default"])
MODEL_RECIPES = [name for name in shipped_recipes() if name not in EXPERIMENTS]


def texts_of(recipe):
    if recipe in TEXTS:
        return TEXTS[recipe]
    if recipe == "granite-1b-a400m":
        return TEXTS["arithmetic-prompts"]
    is_base = "-base" in recipe or recipe in ("qwen3-4b", "qwen3-8b", "qwen2.5-7b", "8x80gb", "short-texts")
    return TEXTS["base-prompts" if is_base else "default"]


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    """Gives the prompts and responses that each term trains on, in a step that has a right and a wrong solution."""
    usual = Tokenizer(save_tokenizer(tmp_path_factory.mktemp("tokenizer")))
    harmony = Tokenizer(save_harmony_tokenizer(tmp_path_factory.mktemp("harmony")))

    def played(texts, *settings, step=1):
        tokenizer = harmony if "gpt-oss-20b" in settings else usual
        solutions = cycle([texts.solver[1], texts.right_solution])

        def output(prompt):
            if prompt.endswith(texts.constructor[0]):
                return texts.constructor[1]
            return next(solutions) if prompt.endswith(texts.solver[0]) else texts.review[1]

        def script(prompt):
            is_harmony = prompt.startswith("<|start|>")
            return tokenizer.encode_pieces([Piece(output(prompt))]).tolist() if is_harmony else output(prompt)

        sizes = "selfplay.solutions_per_task=2", "selfplay.tasks_per_document=2", "selfplay.replace_repeats=false"
        room = [f"prompts.{role}.max_tokens=200" for role in ("solver", "reviewer")]  # A token is a byte here.
        style = ["prompts.style=plain"] if "base-prompts" in settings else []  # as a base model gets
        outcome = play_step(
            tokenizer,
            script,
            *sizes,
            *room,
            *style,
            "run.steps=300",
            *settings,
            documents=[DOCUMENT],
            step=step,
            trust=1,
        )

        def decode(ids):
            return tokenizer._with_controls.decode(ids.tolist(), skip_special_tokens=False)

        by_term = {}
        for sample in outcome.samples:
            by_term.setdefault(sample.term, set()).add((decode(sample.prompt_ids), decode(sample.response_ids)))
        by_term["asked"] = {decode(request.prompt_ids) for request in outcome.requests}
        return by_term

    return played


def assert_trains(samples, prompt_ending, response):
    (prompt,) = {prompt for prompt, own in samples if own == response}
    assert prompt[-len(prompt_ending) :] == prompt_ending


@pytest.mark.parametrize("method", [(), ("paper",)])
@pytest.mark.parametrize("recipe", MODEL_RECIPES)
def test_the_three_terms(play, recipe, method):
    texts = texts_of(recipe)
    trained = play(texts, recipe, *method)
    assert trained.keys() == {"constructor", "solver", "fcp", "asked"}
    assert_trains(trained["constructor"], *texts.constructor)
    assert_trains(trained["solver"], *texts.solver)
    assert_trains(trained["fcp"], texts.fcp, texts.solver[1])


@pytest.mark.parametrize(
    "first_words", [(), ("prompts.reviewer.reply_start=It answers", "prompts.reviewer.examples=[]")]
)
@pytest.mark.parametrize("recipe", MODEL_RECIPES)
def test_the_warm_up_teaches_the_review_as_written_under_the_prompt_that_is_asked_later(play, recipe, first_words):
    texts = texts_of(recipe)
    warm_up, later = (play(texts, recipe, *TEACHER, *first_words, step=step) for step in (1, 257))
    assert warm_up.keys() == {"distill", "asked"}
    assert {response for _, response in warm_up["distill"]} == {texts.distilled}
    assert all(prompt.endswith(texts.review[0]) and prompt in later["asked"] for prompt, _ in warm_up["distill"])


FIXED = BASE_SOLVE.replace("So 9 * [MASK] = 126 in all, we find.", "What is 9 * 14?\n\nAnswer: [MASK]")


@pytest.mark.parametrize("recipe", [name for name in EXPERIMENTS if name not in ("r-zero", "random-masking")])
def test_each_experiment_on_a_base_model(scripted, recipe):
    """Those on fixed questions hide the record's answer, 126."""
    config = load_config("qwen3-8b", recipe)
    is_fixed = config.selfplay.constructor == "questions"
    target, solve = ("126", FIXED) if is_fixed else ("14", BASE_SOLVE)
    right, wrong = (f" Divide.\n<answer>{answer}</answer>" for answer in (target, "15"))
    solutions, spans = cycle([right, wrong]), cycle(["<span>14</span>", "<span>absent</span>"])

    def script(prompt):
        if "<score>" in prompt:
            return f"It is {target}, not 15.\n<score>0.5</score>"
        if "It got this review" in prompt:
            return f" Again.{right}"
        return next(spans) if "<span>" in prompt else next(solutions)

    sizes = "selfplay.solutions_per_task=2", "selfplay.tasks_per_document=2"
    played = scripted(script, "qwen3-8b", recipe, *sizes, documents=[DOCUMENT], trust=1)
    asked, critique = f"{solve}\n\nResponse:\nStep 1.", "It is [MASK], not [MASK]."
    fcp = f"{solve}\nWrite the solution that would get this review: {critique}\n\nResponse:\nStep 1."
    if recipe == "fcp-bootstrap":
        fcp = asked.replace("\n\nPassage:", f"\n\n<EF>{critique}</EF>\nPassage:")
    expected = {
        "constructor": (TEXTS["base-prompts"].constructor[0], "<span>14</span>"),
        "solver": (asked, wrong),
        "fcp": (fcp, wrong),
        "sdpo": (asked, wrong),
        "distill": (TEXTS["base-prompts"].review[0], f"It is {target}, not 15.\n<score>0.5</score>"),
        "sft": (asked, right),
        "retry": (asked, f" Again.{right}"),
        "reviewer": (TEXTS["base-prompts"].review[0], f"It is {target}, not 15.\n<score>0.5</score>"),
    }
    if recipe == "sft":
        expected["sft"] = f"{solve}\n\nResponse:\n", "It is 9 * 14 = 126.\n<answer>126</answer>"
    assert {sample.term for sample in played.samples} == resolve(config).phases.terms
    for term in resolve(config).phases.terms:
        ending, response = expected[term]
        own = [sample for sample in played.samples if sample.term == term]
        pairs = [(played.text(sample.prompt_ids)[-len(ending) :], played.text(sample.response_ids)) for sample in own]
        assert (ending, response) in pairs


def test_random_masks_train_the_solver_on_a_span_of_the_document(scripted):
    settings = "qwen3-8b", "random-masking", "selfplay.random_words=1", "selfplay.tasks_per_document=1"
    played = scripted(lambda _: " <answer>x</answer>", *settings, documents=[Document("ab ab ab . . . . . . . . . .")])
    ending = BASE_SOLVE.replace("So 9 * [MASK] = 126 in all, we find.", "[MASK] [MASK] [MASK] . . . . . . . . . .")
    trained = [(played.text(sample.prompt_ids), played.text(sample.response_ids)) for sample in played.samples]
    assert_trains(trained, f"{ending}\n\nResponse:\nStep 1.", " <answer>x</answer>")


def test_r_zero_trains_a_problem_and_then_its_solutions(scripted):
    answers = cycle([" <answer>126</answer>", " <answer>15</answer>"])

    def script(prompt):
        return "<question>What is 9 * 14?</question>" if "Invent" in prompt else next(answers)

    for step, ending, response in [
        (1, "between <question> and </question>.\n\nResponse:\n", "<question>What is 9 * 14?</question>"),
        (6, f"{FIXED}\n\nResponse:\nStep 1.", " <answer>15</answer>"),
    ]:
        played = scripted(script, "qwen3-8b", "r-zero", documents=[Document("")], step=step)
        trained = [(played.text(sample.prompt_ids), played.text(sample.response_ids)) for sample in played.samples]
        assert_trains(trained, ending, response)


def test_the_base_examples_reason_and_their_reviews_give_nothing_away():
    prompts = load_config("qwen3-8b").prompts
    words = [len(example.reply.split()) for example in prompts.solver.examples]
    assert min(words) >= 70 and max(words) >= 1.4 * min(words)
    assert any(" " in read_last(prompts.constructor.pattern, example.reply) for example in prompts.constructor.examples)
    for example in prompts.reviewer.examples:
        answer = read_last(prompts.solver.pattern, example.fields["solution"])
        assert answer not in example.reply and example.fields["target"] not in example.reply
