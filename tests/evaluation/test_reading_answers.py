"""Which number, letter or formula an output is taken to give. The outputs are model-written."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_alive.base.errors import UserError
from megatron_alive.corpus.columns import literal
from megatron_alive.evaluation.benchmarks import BENCHMARKS, read_questions
from megatron_alive.evaluation.results import table
from tests.evaluation.test_scoring import is_right, write_rows


@pytest.mark.parametrize(
    "output",
    [
        r"\boxed{96 \text{ inches}^3}", r"\boxed{96\,\mathrm{cm}^{3}}", r"\boxed{96 \text{ eggs in 3 trays}}",
        "The answer is 96 eggs from 3 hens.", "The answer is 96. That took 3 steps.", "The answer is 96 (32 times 3).",
        "The answer is 96, as 288 / 96 = 3.", "The answer is about $96 for 3 hours.", "Answer: 96 m^3",
        r"The answer is $32 \times 3 = 96$ eggs from 3 hens.", "The answer is 3 trays * 32 eggs = 96 eggs.",
        "Answer: After 3 days he has 96 eggs.", "Answer: He packs 96 eggs in 3 days.", "The area is 96 feet^3.",
        "So, **Answer**: 96 (step 3)", "Answer: 96\nLet me check the answer: 288 / 96 = 3", r"\boxed{90 + 6} in 3",
        "Answer: 96\nA wrong answer: 3", "Answer: 96% of 3 tons", r"\boxed{x = 96}",
        "The answer is **96**. Step 3 holds.",
        "The answer is 96, 3 fewer than last week.", "Answer: $96; 3% of it is tax.", "The answer is 96, 3 more.",
        "Answer: He fills 96 trays of 3 eggs.", "Answer: His 3 hens lay a total of 96 eggs.",
        "The answer is thus 96 for 3 hens.", "Answer: 96\nAfter step 3 the answer is indeed correct.",
        "Here is my answer: 96 eggs\nThat took 3 steps.", "Here is the answer:\n\n**96**\n\nThat took 3 steps.",
        "This is my final answer: 96 eggs from 3 hens.", r"\boxed{96} \boxed{96}", r"\boxed{3}, no, \boxed{96}",
    ],
)  # fmt: skip
def test_the_stated_number_counts_and_no_other(output):
    assert is_right("gsm8k", output, "96")
    assert not is_right("gsm8k", output, "3")


@pytest.mark.parametrize("preamble", ["Here's my answer:\n\n", "To reach the final answer: ", "**Detailed answer:**\n"])
@pytest.mark.parametrize(
    "steps",
    [
        "He has 3 trays.\nSo he has 96", "take 32 times 3. That makes 96.", "First, count the trays.\nThey hold 96.",
        "1. Count the 3 trays.\n2. They hold 96.", "1 + 2 = 3\n3 * 32 = 96", "3 trays are full.\nThey hold 96.",
        "**Step 1:** count 3 trays.\nThey hold 96.", "A tray holds 32.\nAll hold 96.", "\\[ 1 + 2 = 3 \\]\nSo 96.",
    ],
)  # fmt: skip
def test_a_preamble_states_no_answer(preamble, steps):
    assert BENCHMARKS["gsm8k"].judge.read(preamble + steps, False) == "96"
    assert BENCHMARKS["gsm8k"].judge.read(preamble + steps, True) is None
    assert BENCHMARKS["math500"].judge.read("The answer is 7.\n" + preamble + steps, False) == "7"


@pytest.mark.parametrize(
    "output",
    [
        "The answer is 96 or maybe 97.", "The answer is 96 and 97.", r"\boxed{96, 97}", r"\boxed{96} \boxed{97}",
        "The answer is 96, 97 are both possible.", "The answer is 96, 97 or more.",
    ],
)  # fmt: skip
def test_a_choice_of_numbers_is_wrong(output):
    assert not is_right("gsm8k", output, "96") and not is_right("gsm8k", output, "97")


@pytest.mark.parametrize(
    "output",
    [
        r"$$\text{The answer is } (F)$$", r"\[ \textbf{Answer: F} \]", r"\(\text{Answer:}\quad F\)", "👉 Answer: F",
        "The answer is F, which names argon.", "The answer is F (argon).", "The answer is F - argon",
        r"\boxed{F \text{ (argon)}}", r"\boxed{\textbf{\text{F}}}", r"It weighs \boxed{40}, so the answer is (F).",
        r"\boxed{F}, which is \boxed{40}", "Hence my final answer: **F**", "Final answer: Answer: F",
        "The answer is (F), not (G).", "The answer is (F), and (G) is wrong.", "The answer is (F) both (A) and (G).",
        "The answer is option F for this gas.", "The answer is F, I think.", "Answer: F\nWhy this answer: it is inert.",
        "The answer is (F) G and H", "The answer is F. A noble gas is inert.",
        "The answer is (F) (a) 40 g, (b) 18 protons", "The answer is (F) P(A, G) = P(G | A, H) P(A)",
        "The answer is (F) the pair (G, H)", "The answer is (F) (G + H) / 2",
        "The answer is thus (F).", "The answer is, therefore, F.",
        "The answer is most likely **F**.", "The correct option then is obviously: F",
        "Here is my answer: option F\nIt has 18 protons.", "Here is my answer:\n(F) argon gas\nIt has 18 protons.",
        r"\boxed{G} No, wait: \boxed{F}", r"\boxed{A} \boxed{G} were guesses. It is \boxed{F}", r"\boxed{F} \boxed{F}",
        r"\boxed{40} \boxed{F}", r"\boxed{40} \boxed{(F) 40}", r"\text{Answer:} \boxed{F}",
    ],
)  # fmt: skip
def test_one_clearly_chosen_letter_counts(output):
    assert [letter for letter in "AFGH" if is_right("mmlu-pro", output, letter)] == ["F"]


@pytest.mark.parametrize(
    "output",
    [
        "The answer is (F), (G) or (H).", "The answer is F, G, H.", "The answer is F and G are both right.",
        "The answer is (F) argon and (G) neon.", "The answer is (F)/(G).", "The answer is (F) (G) (H)",
        "The answer is **F**, **G**, and **H**", r"\boxed{F} or \boxed{G}", r"$\boxed{F}$, $\boxed{G}$, $\boxed{H}$",
        "The answer is option F or option G.", "The answer is (F), or possibly (A).", "The answer is F, A and G",
        "The answer is (F). No, the answer is none of these.",
        r"\boxed{F} \boxed{G} \boxed{H}", r"\boxed{G}\boxed{A}", r"$\boxed{\text{F}}$ \quad $\boxed{\text{G}}$",
        "The answer is (f) (g)", "The answer is (F) (or G)", "The answer is (F) P(A, H) or (G) P(A)",
        "The answer is clearly not F.", "The answer is therefore F or G.",
    ],
)  # fmt: skip
def test_a_list_of_letters_earns_none_of_them(output):
    assert not any(is_right("mmlu-pro", output, letter) for letter in "AFGH")


@pytest.mark.parametrize(
    ("name", "output", "reference", "verdict"),
    [
        ("math500", "That settles it. Final answer: $\\frac{3}{8}$", "0.375", True),
        ("math500", r"\[ \text{Answer: } \frac{3}{8} \]", "0.375", True),
        ("math500", "The answer is 17. It took 4 steps.", "17", True),
        ("math500", r"\boxed{3^{-50}}", "3^{-51}", False),
        ("math500", r"\boxed{3^{-50}}", r"\frac{1}{9^{25}}", True),
        ("math500", r"\boxed{0.00000004}", "0.00000003", False),
        ("math500", r"\boxed{0.00000004}", r"4 \times 10^{-8}", True),
        ("math500", r"\boxed{0.00000004}", "0", False),
        ("math500", r"\boxed{(1, 10^{-30})}", "(1, 10^{-31})", False),
        ("math500", r"\boxed{y = 10^{-30} x}", "y = 10^{-31} x", False),
        ("math500", r"\boxed{1 + 10^{-30}}", "1 + 10^{-31}", False),
        ("math500", r"\boxed{0.142857}", r"\frac17", True),
        ("math500", r"\boxed{\sqrt{3 + 2\sqrt2}}", r"1 + \sqrt2", True),
        ("math500", r"\boxed{0.25x + 0.25x}", r"\frac{x}{2}", True),
        ("math500", r"\boxed{25}", r"25\%", True),
        ("math500", r"\boxed{102_{3}}", "102_4", False),
        ("math500", r"\boxed{102_{\text{three}}}", "102_4", False),
        ("math500", r"\boxed{102_{4}}", "102_4", True),
        ("math500", r"\boxed{102}", "102_4", True),
        ("math500", r"\boxed{4\,608\,000}", "4608000", True),
        ("math500", r"\boxed{\frac{1}{4\ 608}}", r"\frac{1}{4608}", True),
        ("math500", r"\boxed{4\,608}", "612", False),
        ("math500", r"\boxed{(4,\,608)}", "(4, 608)", True),
        ("gsm8k", "The answer is 4 608 dollars.", "4608", True),
        ("bbeh", "Thus, Answer: (D), as the dots show.", "(D)", True),
        ("bbeh", "Thus, Answer: (D) or (E)", "(D)", False),
        ("bbeh", "The answer is Dr. Who", "Dr. Who", True),
        ("bbeh", "The answer is therefore invalid.", "invalid", True),
        ("bbeh", "The answer is likely.", "likely", True),
        ("bbeh", "After 3 steps, here is my answer: not valid", "not valid", True),
        ("planning-q", r"\boxed{2, 3, 4}", "2", False),
    ],
)
def test_formulas_and_words_are_judged_by_their_value(name, output, reference, verdict):
    assert is_right(name, output, reference) == verdict


PIECES = [
    *"{}()$=,.*^ \n1Fx",
    r"\boxed{",
    r"\text{",
    r"\[",
    r"\]",
    r"\,",
    "Answer:",
    "answer is ",
    "####",
    " or ",
    "000",
]


@given(st.lists(st.sampled_from(PIECES)).map("".join), st.booleans())
def test_any_output_gives_at_most_one_letter_and_a_last_box_settles_it(output, cut_off):
    for benchmark in BENCHMARKS.values():
        assert benchmark.judge.read(output, cut_off) != ""
        assert benchmark.judge.read(output + "\nSo \\boxed{7}" * 4, cut_off) is not None
    assert sum(is_right("mmlu-pro", output, letter) for letter in "AFX") <= 1
    assert is_right("mmlu-pro", output + "\nSo \\boxed{B}", "B")
    assert BENCHMARKS["gsm8k"].judge.read(output + "\nSo \\boxed{7}", cut_off) == "7"


@pytest.mark.parametrize("options", ["['red' \"it's blue\"\n 'set(x)']", "['red', \"it's blue\", 'set(x)']"])
def test_options_are_read_apart_with_or_without_commas(tmp_path, options):
    rows = [{"question": "Which?", "options": options, "answer": "A"}]
    (question,) = read_questions("mmlu-pro", write_rows(tmp_path / "rows.csv", rows))
    assert question.text == "Which?\n\nA. red\nB. it's blue\nC. set(x)"


@given(st.lists(st.text() | st.integers()))
def test_a_list_reads_back_with_or_without_commas(items):
    assert literal(repr(items)) == literal(f"[{' '.join(map(repr, items))}]") == items


@pytest.mark.parametrize("options", ["'red'", "{'red', 'blue'}", str(["red"] * 27), "['red' ... 'blue']"])
def test_options_that_are_no_whole_list_are_refused(tmp_path, options):
    rows = [{"question": "Which?", "options": options, "answer": "A"}]
    with pytest.raises(UserError, match="list"):
        read_questions("mmlu-pro", write_rows(tmp_path / "rows.csv", rows))


def test_bbehs_figure_is_called_the_micro_average():
    summary = {"questions": 4, "accuracy": 0.5, "low": 0.2, "high": 0.8, "cut_off": 0, "unanswered": 0, "too_long": 0}
    assert "| bbeh (micro average) |" in table({"bbeh": {"model": summary}})
