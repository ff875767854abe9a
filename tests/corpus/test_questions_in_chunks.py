"""Worked problems that are longer than a chunk, the held-out share, and the generated corpus."""

import json

import pytest

from megatron_alive.config.schema import DataConfig
from megatron_alive.corpus.stream import Corpus
from tools.equations import equations

SOLUTION = " ".join(f"Step {number} gives {number * 7}." for number in range(30)) + " So it is \\boxed{203}."


def by_character(text):
    return range(len(text))


def corpus_of(tmp_path, rows, held_out=0, share=1.0, **settings):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Corpus(
        DataConfig(path=str(tmp_path / "rows.jsonl"), **settings), by_character, 0, held_out, held_out_share=share
    )


def chunks(tmp_path, problem, **settings):
    corpus = corpus_of(tmp_path, [{"problem": problem, "solution": SOLUTION}], max_tokens=160, **settings)
    return corpus.chunks(corpus.indexes[0][0])


def test_every_chunk_of_a_solution_begins_with_its_problem(tmp_path):
    problem = "What is seven times twenty-nine?"
    found = chunks(tmp_path, problem, preset="numinamath")
    assert len(found) > 3 and all(len(chunk.text) <= 160 and chunk.is_maths for chunk in found)
    heads, parts = zip(*(chunk.text.split("\n\n") for chunk in found), strict=True)
    assert set(heads) == {problem} and " ".join(parts) == SOLUTION
    assert [chunk.answer for chunk in found[-2:]] == ["", "203"]
    assert sum(problem in chunk.text for chunk in chunks(tmp_path, problem, question_in_every_chunk=False)) == 1


def test_of_a_problem_that_leaves_no_room_nothing_is_lost_and_its_end_is_repeated(tmp_path):
    problem = "A long story of many things comes first. " * 6 + "What is the total of them all?"
    found = chunks(tmp_path, problem)
    assert all(len(chunk.text) <= 160 and not chunk.is_maths for chunk in found)
    story = [chunk.text for chunk in found if "Step" not in chunk.text and "boxed" not in chunk.text]
    (ending,) = {chunk.text.split("\n\n")[0] for chunk in found[len(story) :]}
    assert " ".join([*story, ending]) == problem


@pytest.mark.parametrize(("size", "held"), [(9, 0), (48, 4), (3000, 256)])
def test_a_small_corpus_gives_up_a_tenth_at_most(tmp_path, size, held):
    rows = [{"text": f"This is document number {number}."} for number in range(size)]
    assert len(corpus_of(tmp_path, rows, 256, 0.1).held_out) == held


def test_the_records_that_leave_with_a_held_out_one_count_towards_that_tenth(tmp_path):
    rows = [
        {"context": f"This passage has the number {n // 5}.", "question": f"{n}?", "answer": "a"} for n in range(100)
    ]
    corpus = corpus_of(tmp_path, rows, 256, 0.1)
    assert corpus.held_out and len({document.text for document in corpus.documents(0, 200)}) == 90


def test_the_shipped_equations_are_generated_true_and_of_different_numbers():
    (index,) = Corpus(DataConfig(path="builtin:equations"), by_character, 0).indexes
    texts = [index[number].text for number in range(index.summary.documents)]
    assert texts == equations()
    assert all(eval(text.replace("=", "==")) for text in texts)
    assert len({frozenset(text.split()[::2]) for text in texts}) == len(texts)
