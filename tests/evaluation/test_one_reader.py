"""Training and evaluation read a record alike, and lose none of it. The records are model-written."""

import pytest

from megatron_alive.base.errors import UserError
from megatron_alive.config.schema import EvalConfig, SourceConfig
from megatron_alive.corpus.source import Source
from megatron_alive.evaluation.opening import open_benchmark
from tests.evaluation.test_scoring import write_rows

TALE = "The ferry left at nine and took two hours."
WHICH = "Which floats?"
LISTED = "Which floats?\n\nA. iron\nB. cork"


def user(content, **more):
    return {"role": "user", "content": content, **more}


@pytest.fixture
def trained(tmp_path):
    return lambda rows, suffix="jsonl": list(Source(SourceConfig(path=write_rows(tmp_path / f"a.{suffix}", rows))))


@pytest.fixture
def scored(tmp_path):
    def open_rows(rows, suffix="jsonl", **custom):
        file = write_rows(tmp_path / f"b.{suffix}", rows)
        return open_benchmark("mine", EvalConfig(benchmarks=["mine"], data={"mine": file}, custom={"mine": custom}))

    return open_rows


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("row", "question", "answer"),
    [
        ({"passage": TALE, "question": "When?", "answer": "11"}, f"{TALE}\n\nWhen?", "11"),
        ({"Question": "When?", "Article": TALE, "ground_truth": "11"}, f"{TALE}\n\nWhen?", "11"),
        ({"context": TALE, "question": "When?", "answers": {"text": ["11"], "at": [0]}}, f"{TALE}\n\nWhen?", "11"),
        ({"context": [TALE, "It sank."], "problem": "When?", "answer": "11"}, f"{TALE}\nIt sank.\n\nWhen?", "11"),
        ({"passage": TALE, "prompt": [user("When?")], "answer": "11"}, f"{TALE}\n\nWhen?", "11"),
        ({"prompt": f"{TALE} When?", "question": "When?", "context": TALE, "answer": "11"}, f"{TALE} When?", "11"),
        ({"prompt": "Be brief.", "question": "When?", "answer": "11"}, "Be brief.\n\nWhen?", "11"),
        ({"question": "When?", "text": "Q: When? A: 11", "answer": "11"}, "When?", "11"),
        ({"question": "When?", "answer": "Add. \\boxed {11}"}, "When?", "11"),
        ({"question": "When?", "answer": "<think>\\boxed{10}?</think>11"}, "When?", "11"),
        ({"question": "Where?", "answer": "It is north.\n#### Oslo"}, "Where?", "Oslo"),
        ({"question": "When?", "answer": '["11", "23"]'}, "When?", "11"),
        ({"question": "When?", "answer": ["eleven", "11"]}, "When?", "eleven"),
        ({"question": "Where?", "answer": "[1, 2]"}, "Where?", "[1, 2]"),
        ({"prompt": [user("When?")], "reward_model": {"ground_truth": "[11]"}}, "When?", "11"),
        ({"question": WHICH, "A": "iron", "B": "cork", "C": "", "answer": "B"}, LISTED, "B"),
        ({"question": WHICH, "Option 1": "iron", "Option 2": "cork", "answer": 2}, LISTED, "B"),
        ({"question": WHICH, "opa": "iron", "opb": "cork", "answer": "(b)"}, LISTED, "B"),
        ({"question": WHICH, "choices": ["iron", "cork"], "answer": 1}, LISTED, "B"),
        ({"question": WHICH, "choices": {"text": ["iron", "cork"], "label": [1, 2]}, "answerKey": "2"}, LISTED, "B"),
        ({"question": WHICH, "options": {"A": "iron", "B": "cork"}, "answer": "B"}, LISTED, "B"),
        ({"question": "What is 3 times 1?", "a": 3, "b": 1, "answer": 3}, "What is 3 times 1?", "3"),
        ({"question": "Solve x + 2 = 3.", "a": 1, "b": 2, "answer": 1}, "Solve x + 2 = 3.", "1"),
        ({"question": "Six sevens?", "a": 6, "b": 7, "answer": 42}, "Six sevens?", "42"),
        ({"question": "3 + 4 * 2?", "op1": "+", "op2": "*", "answer": 11}, "3 + 4 * 2?", "11"),
        ({"question": "What prints?", "answer": "[5]"}, "What prints?", "[5]"),
        ({"question": "How many?", "query": "SELECT count(*) FROM t", "paragraph": 3, "answer": "6"}, "How many?", "6"),
    ],
)  # fmt: skip
def test_a_record_has_the_same_question_and_answer_for_both(trained, scored, suffix, row, question, answer):
    (document,), (asked,) = trained([row], suffix), scored([row], suffix).questions
    assert (document.question, document.answer) == (asked.text, asked.references[0]) == (question, answer)


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"question": WHICH, "options": "a ) iron , b ) cork", "answer": "b"}, f"{WHICH}\n\na ) iron , b ) cork\n\nb"),
        ({"prompt": WHICH, "response": "Cork.", "choices": [{"index": 0}]}, f"{WHICH}\n\nCork."),
        ({"question": "Add these.", "input": [6, 7], "answer": "13"}, "Add these.\n\n[6, 7]\n\n13"),
        ({"messages": [user(WHICH, uuid="7-a"), {"role": "assistant", "content": "Cork."}]}, f"{WHICH}\n\nCork."),
    ],
)
def test_training_takes_columns_in_other_forms(trained, row, text):
    assert [document.text for document in trained([row])] == [text]


def test_every_answer_of_a_list_in_a_text_is_right(scored):
    (question,) = scored([{"question": "Where?", "answer": "['Oslo' 'Christiania']"}]).questions
    assert question.references == ("Oslo", "Christiania")


@pytest.mark.parametrize(
    ("turn", "text"),
    [
        ({"content": None, "tool_calls": [{"name": "tide", "args": {"port": "Hull"}}]}, 'tide({"port": "Hull"})'),
        ({"tool_calls": [{"function": {"name": "tide", "port": "Hull"}}]}, 'tide({"port": "Hull"})'),
        ({"content": "", "function_calls": "tide(port='Hull')"}, "Tool call: tide(port='Hull')"),
        ({"content": [{"type": "level", "metres": 4}]}, '{"type": "level", "metres": 4}'),
        ({"content": [{"text": "High.", "metres": 4}]}, '{"text": "High.", "metres": 4}'),
        ({"content": [{"type": "text", "value": "High."}]}, "Assistant: High.\n"),
        ({"content": None, "refusal": "I cannot say."}, "refusal: I cannot say."),
        ({"parts": [{"text": "High."}], "id": "7", "toxic": False}, "Assistant: High.\n"),
    ],
)
def test_no_part_of_a_chat_vanishes(trained, turn, text):
    (document,) = trained([{"messages": [user("The tide?"), {"role": "assistant", **turn}, user("Thanks.")]}])
    assert text in document.text


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"question": WHICH, "left": "iron", "right": "cork", "answer": "B"}], "not read: left, right"),
        ([{"question": WHICH, "options": "iron or cork", "answer": "B"}], "'options' holds 'iron or cork'"),
        ([{"question": "?", "answer": answer} for answer in ("", "4")], "line 1: the answer in 'answer' is empty"),
        ([{"question": "?", "answer": a, "solution": "Add."} for a in (None, "4")], "line 1: the answer in 'answer'"),
        ([{"prompt": [user([{"type": "image"}, {"type": "text", "text": "Who?"}])], "answer": "x"}], "has 'image'"),
        ([{"question": "?", "answer": answer} for answer in ("4", "2,5")], "line 2: the answer '2,5' stands among"),
        ([{"prompt": [user("Who?", table=[[1]])], "answer": "x"}], "turn 1 of 'prompt' has 'table'"),
        (
            [{"prompt": [{"role": "assistant", "content": "", "tool_calls": ["f()"]}, user("So?")], "answer": "x"}],
            "has a turn of 'Tool call'",
        ),
    ],
)
def test_what_a_model_would_not_be_shown_is_named(scored, rows, cause):
    with pytest.raises(UserError, match=cause):
        scored(rows)


def test_options_in_columns_of_any_name(scored):
    row = {"question": WHICH, "left": "iron", "right": "cork", "answer": "cork"}
    (question,) = scored([row], options="left,right").questions
    assert (question.text, question.references) == (LISTED, ("B",))


def test_an_index_that_names_no_option_is_refused_in_training(trained):
    with pytest.raises(UserError, match="line 1: the answer 2 names none of the 2 options"):
        trained([{"question": WHICH, "choices": ["iron", "cork"], "answer": 2}])


@pytest.mark.parametrize("odd", ["N/A", "2^5", "C", "12 kg"])
@pytest.mark.parametrize(
    ("usual", "right", "wrong"),
    [("15", "I add 7 and 8, and so have 15 eggs.", "15 less 1 is 14"), ("Edam", "Edam", "\\boxed{made}")],
)
def test_an_odd_answer_changes_no_other_rows_verdict(scored, odd, usual, right, wrong):
    judge = scored([{"question": "?", "answer": answer} for answer in (usual, odd, usual)]).judge
    assert [judge.matches(judge.read(output, False), usual) for output in (right, wrong)] == [True, False]


def test_a_spreadsheets_number_is_a_number_and_an_odd_row_is_named(scored, capsys):
    opened = scored([{"question": "?", "answer": answer} for answer in ("7", "2.5E+04", "many")], "csv")
    assert opened.questions[1].references == ("25000",)
    assert "line 4: the answer 'many' gets the judge exact" in capsys.readouterr().err
