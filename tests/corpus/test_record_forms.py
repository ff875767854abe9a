"""Columns to documents. The records are model-written. Beside each preset's stands the source of its form."""

import difflib
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_alive.config.schema import SourceConfig
from megatron_alive.corpus.document import last_mention
from megatron_alive.corpus.patches import reverse_patch
from megatron_alive.corpus.source import Source
from megatron_alive.text.boxes import final_answer
from megatron_alive.text.words import INSIDE

PATCH = "diff --git a/m b/m\nindex {} 100644\n--- a/m\n+++ b/m\n@@ -1,2 +1,2 @@ def f():\n x = 1\n-{}\n+{}\n"
BUG, FIX = PATCH.format("1a..2b", "return x", "return -x"), PATCH.format("2b..1a", "return -x", "return x")
# For each preset: rows, then the text and final answer of the first. Any other row is skipped as empty.
NUMINA = [{"content": "Half?", "role": "user"}, {"content": r"So $\boxed{\frac{1}{2}}$.", "role": "assistant"}]
PRESETS = {
    # huggingface/datasets at 01022d1, datasets/wikipedia/README.md, "Data Fields".
    "wikipedia": ([{"id": "1", "url": "u", "title": "Ice", "text": "Ice is cold."}], "Ice is cold.", ""),
    # SynthLabsAI/big-math at dc0d2aa, signals/rollouts_based_signals/sample_from_model.py, reads `problem`. The other
    # columns are as third parties' loaders list them.
    "big-math": (
        [{"problem": "2+2?", "answer": "4", "source": "s", "domain": ["a"], "llama8b_solve_rate": 1.0}],
        "2+2?\n\n4",
        "4",
    ),
    # TIGER-AI-Lab/General-Reasoner at 0c356d3, tinker_scripts/tinker_train_general_reasoner.py.
    "webinstruct": ([{"question": "Why?", "answer": "Heat"}], "Why?\n\nHeat", "Heat"),
    # project-numina/aimo-progress-prize at a3f4d5d, training/configs/stage-1-cot.yaml, reads `messages`. The other
    # columns are as third parties print them.
    "numinamath": (
        [{"source": "s", "problem": "Half?", "solution": NUMINA[1]["content"], "messages": NUMINA}],
        "Half?\n\n" + r"So $\boxed{\frac{1}{2}}$.",
        r"\frac{1}{2}",
    ),
    # google-deepmind/code_contests at b71eef3, contest_problem.proto. `datasets` stores a repeated message as lists.
    "code-contests": (
        [
            {
                "name": "A",
                "description": "Print 1.",
                "public_tests": {"input": [""], "output": ["1\n"]},
                "solutions": {"language": [2, 1, 3], "solution": ["C", "2", "print(1)"]},
                "incorrect_solutions": {"language": [3], "solution": ["print(2)"]},
            },
            {"name": "B", "description": "Print 2.", "solutions": {"language": [2], "solution": ["C"]}},
        ],
        "Print 1.\n\nprint(1)",
        "",
    ),
    # SWE-bench/SWE-smith at 01184d1, swesmith/harness/gather.py, which commits `patch` as the bug.
    "swe-smith": (
        [
            {"instance_id": "a", "repo": "r", "patch": BUG, "problem_statement": s, "FAIL_TO_PASS": ["t"]}
            for s in ("Wrong sign.", "")
        ],
        f"Wrong sign.\n\n{FIX}",
        "",
    ),
}


@pytest.mark.parametrize("preset", PRESETS)
def test_the_papers_corpora_with_their_preset_and_without(tmp_path, preset):
    rows, text, answer = PRESETS[preset]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    for config in (SourceConfig(path=str(tmp_path), preset=preset), SourceConfig(path=str(tmp_path))):
        (document,) = [document for document in Source(config) if document.text]
        assert (document.text, document.answer) == (text, answer)
        assert document.is_code == (preset in ("code-contests", "swe-smith"))
    assert "/" in Source(SourceConfig(preset=preset)).dataset_name


@pytest.mark.parametrize(
    ("record", "settings", "text", "answer"),
    [
        ({"Content": "c", "id": 1}, {}, "c", ""),
        ({"question": "q", "answer": "Add.\n#### 1,000"}, {}, "q\n\nAdd.\n#### 1,000", "1,000"),
        ({"problem": "q", "solution": "s", "answer": 7}, {}, "q\n\ns\n\n7", "7"),
        ({"problem": "q", "solution": "So 7", "answer": 7.0}, {}, "q\n\nSo 7", "7"),
        ({"problem": "q", "solution": "12 and 2.5", "answer": 2}, {}, "q\n\n12 and 2.5\n\n2", "2"),
        ({"text": "t", "question": "q", "answer": {"a": True}}, {}, "t", ""),
        ({"q": "q", "options": ["A", "B"], "answer": "B"}, {"question": "{q}\n{options}"}, "q\nA\nB\n\nB", "B"),
        ({"context": "c", "question": "q", "answer": "a"}, {}, "c\n\nq\n\na", "a"),
        ({"instruction": "i", "input": "", "output": "o"}, {}, "i\n\no", ""),
        ({"prompt": "def f():\n", "canonical_solution": "    pass\n"}, {}, "def f():\n    pass\n", ""),
        ({"text": "t", "question": "q", "answer": "a"}, {}, "t", "a"),
        ({"Frage": "q", "Antwort": "a"}, {"question": "frage", "answer": "Antwort"}, "q\n\na", "a"),
        ({"text": "t", "Long Form": "l"}, {"column": "long form"}, "l", ""),
        (
            {"title": "{text}", "text": "t"},
            {"template": "{Title}: {text} {{x}} \\boxed{}"},
            "{text}: t {x} \\boxed{}",
            "",
        ),
    ],
)
def test_usual_columns_and_templates(tmp_path, record, settings, text, answer):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    (document,) = Source(SourceConfig(path=str(tmp_path / "a.jsonl"), **settings))
    assert (document.text, document.answer) == (text, answer)


def test_an_input_that_only_some_records_have(read):
    records = [{"instruction": "i", "output": "o"}, {"instruction": "i", "input": "n", "output": "o"}]
    assert (
        read("a.json", json.dumps(records))
        == read("a.json", json.dumps(records[::-1]))[::-1]
        == ["i\n\no", "i\n\nn\n\no"]
    )


def test_fixed_questions_need_a_corpus_that_has_some(alive):
    assert "has none" in alive("corpus", "builtin:sample", "grpo", "--stats")[2]


def test_a_template_that_names_a_missing_column(read):
    assert "no 'titel'. Its columns are: title" in read("a.csv", "title\na\n", "data.template={titel}", status=2)


LINES = st.lists(st.sampled_from(["a", "b", "c", "", "-- d", "++ e"]), max_size=12)


@given(LINES, LINES)
def test_a_reversed_patch_leads_back(before, after):
    patch = "".join(f"{line}\n" for line in difflib.unified_diff(before, after, "a/f", "b/f", n=99, lineterm=""))
    body = reverse_patch(patch).splitlines()[3:]
    if before != after:
        assert [line[1:] for line in body if line[0] != "+"] == after
        assert [line[1:] for line in body if line[0] != "-"] == before


@pytest.mark.parametrize(
    ("name", "documents", "answers"),
    [("gsm8k/train", 1500, 1500), ("code/problems", 60, 0), ("wikipedia/paragraphs_multilingual", 25, 0)],
)
def test_real_corpora_need_no_settings(shared_data, name, documents, answers):
    read = list(Source(SourceConfig(path=str(shared_data / f"{name}.jsonl"))))
    assert sum(bool(document.text) for document in read) == documents
    assert sum(bool(document.answer) and document.text.endswith(document.answer) for document in read) == answers


@pytest.mark.parametrize(
    ("solution", "answer"),
    [
        ("\\boxed{1} or \\boxed{\\frac{2}{3}} } \\boxed{4", "\\frac{2}{3}"),
        ("\\boxed{a \\boxed{b}}", "b"),
        ("\\boxed{" + "{" * 30_000 + "}" * 30_001, "{" * 30_000 + "}" * 30_000),
        ("\\boxed{5}" + " y}" * 50_000, "5"),
        ("####" + " " * 200_000 + "\nA heading, not an answer.", ""),
        ("#### Steps\nAdd.\n####  8 \n", "8"),
        ("So \\boxed{9}.\n\n#### Further reading", "9"),
        ("Nine.\n#### 3. Summary", ""),
        ("Add.\n#### 8 dollars", "8 dollars"),
        ("#### \\boxed{6}", "6"),
        ("<think>Is it \\boxed{3}?\n#### 3\n</think>It is nine.", ""),
        ("[THINK]\\boxed{3}[/THINK]\\fbox {9}", "9"),
        ("So $\\boxed 9$.", "9"),
    ],
    ids=range(13),
)
def test_the_final_answer_among_stray_braces_and_spaces(solution, answer):
    assert final_answer(solution) == answer


def test_the_last_mention_is_that_of_a_plain_search():
    rng = random.Random(0)
    for _ in range(3000):
        unit = "".join(rng.choices("a1 .", k=rng.randint(1, 3)))
        text = "".join(rng.choices([unit, unit * 5, "a", " "], k=6))
        answer = (unit * 6)[: rng.randint(1, 8)]
        spans = [(start, start + len(answer)) for start in range(len(text)) if text.startswith(answer, start)]
        whole = [span for span in spans if not any(INSIDE.match(text, edge) for edge in span)]
        assert last_mention(answer, text) == max(whole, default=None)


def test_a_note_about_the_last_line_stays_with_it():
    patch = "@@ -1 +1 @@\n-a\n\\ No newline at end of file\n+b\n"
    assert reverse_patch(patch) == "@@ -1 +1 @@\n-b\n+a\n\\ No newline at end of file\n"
