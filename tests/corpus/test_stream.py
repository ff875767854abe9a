import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_alive.base.errors import UserError
from megatron_alive.base.seeds import permuted_index
from megatron_alive.config.schema import DataConfig
from megatron_alive.corpus import index, stream
from megatron_alive.corpus.stream import Corpus
from tests.corpus.test_chunking import token_starts


def write(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


def texts(first, count, seed=0, **data):
    corpus = Corpus(DataConfig(max_tokens=8, **data), token_starts, seed)
    return [document.text for document in corpus.documents(first, count)]


@given(st.integers(1, 200), st.integers())
def test_the_order_is_a_permutation(size, key):
    assert sorted(permuted_index(position, size, key) for position in range(size)) == list(range(size))


def test_the_order_of_a_seed_never_changes(tmp_path):
    """Checkpoints hold only a count of documents."""
    assert "".join(texts(0, 14, path=write(tmp_path / "c.jsonl", "abcdefg"))) == "baegfcdcgfaedb"


def test_each_epoch_is_a_new_order_of_all_chunks_of_all_files(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "WINDOW", 16)
    for name in "ab":
        write(
            tmp_path / f"{name}.jsonl", [f"{name}{n} is first.\n\n{name}{n} is second." for n in range(40)] + ["", None]
        )
    first, second = texts(0, 160, path=str(tmp_path)), texts(160, 160, path=str(tmp_path))
    assert len(set(first)) == 160
    assert sorted(first) == sorted(second)
    assert second != first != texts(0, 160, seed=1, path=str(tmp_path))
    assert {text[0] for text in first[:12]} == {"a", "b"}
    assert {text.split()[2] for text in first[:12]} == {"first.", "second."}


@pytest.mark.parametrize("start", [5, 6, 7, 8, 14])
def test_resuming_around_an_epochs_end_gives_the_same_documents(tmp_path, start):
    path = write(tmp_path / "c.jsonl", "abcdefg")
    assert texts(start, 6, path=path) == texts(0, 20, path=path)[start:][:6]


def test_sources_mix_by_weight_in_every_step_whatever_their_sizes(tmp_path):
    sources = [{"path": write(tmp_path / "a.jsonl", "a"), "weight": 3}, {"path": write(tmp_path / "b.jsonl", "b" * 50)}]
    mixed = texts(0, 40, sources=sources)
    assert [mixed[start : start + 8].count("a") for start in range(0, 40, 8)] == [6] * 5
    assert texts(13, 5, sources=sources) == mixed[13:18]


def test_a_large_source_is_read_once_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "KEPT_FROM_BYTES", 0)
    data = {"path": write(tmp_path / "c.jsonl", "a"), "cache": str(tmp_path / "cache")}
    assert texts(0, 1, **data) == ["a"]
    with monkeypatch.context() as patch:
        patch.setattr(index, "_build", None)
        assert texts(0, 1, **data) == ["a"]
    write(tmp_path / "c.jsonl", ["bb"])
    assert texts(0, 1, **data) == ["bb"]
    assert len(list((tmp_path / "cache").glob("*/pieces"))) == 1


def test_an_open_corpus_holds_nothing_for_each_document(tmp_path):
    data = DataConfig(path=write(tmp_path / "c.jsonl", map(str, range(10_000))))
    tracemalloc.start()
    corpus = Corpus(data, token_starts, 0)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert corpus.indexes[0].summary.documents == 10_000
    assert held < 4 * 10_000


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def test_a_last_word_takes_a_sentence_from_its_neighbour(tmp_path):
    first, second = "we go up to it.", "it is so to me."
    path = write_records(tmp_path / "c.jsonl", [{"question": f"{first} {second}", "answer": "ok"}])
    data = DataConfig(path=path, max_tokens=13, question_in_every_chunk=False)
    chunks = {(chunk.text, chunk.answer) for chunk in Corpus(data, token_starts, 0).documents(0, 2)}
    assert chunks == {(first, ""), (f"{second}\n\nok", "ok")}


def test_a_last_word_is_no_piece_of_its_own_but_a_short_document_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "PIECE_CHARACTERS", 30)
    data = DataConfig(path=write(tmp_path / "c.jsonl", ["one two three four five six.\nEnd", "Short"]))
    found = {chunk.text for chunk in Corpus(data, token_starts, 0).documents(0, 6)}
    assert found == {"one two three four five six.\nEnd", "Short"}


def test_a_very_long_record_is_tokenised_in_pieces_or_refused_as_a_fixed_question(tmp_path):
    record = {"question": "How many?", "solution": f"{'Count ' * 30}them all. " * 6000, "answer": "many"}
    data, lengths = DataConfig(path=write_records(tmp_path / "c.jsonl", [record])), []

    def measured(text):
        lengths.append(len(text))
        return range(0, len(text), 4)

    corpus = Corpus(data, measured, 0)
    chunks = corpus.chunks(corpus.indexes[0][0])
    texts = ["How many?", *(chunk.text.removeprefix("How many?\n\n") for chunk in chunks)]
    assert " ".join(texts).split() == " ".join(record.values()).split()
    assert max(lengths) <= index.PIECE_CHARACTERS
    with pytest.raises(UserError, match=r"starts with 'How many.* may have 1,048,576"):
        Corpus(data, None, 0)


RIVERS = ["Arno", "Douro", "Elbe", "Loire", "Tiber", "Volga"]
PASSAGE = "The {} runs past old towns."
TWINS = {
    "context": (lambda river, n: {"context": PASSAGE.format(river), "question": f"Why {n}?", "answer": "So"}, ""),
    "input": (
        lambda river, n: {"instruction": f"Say it {n} times.", "input": PASSAGE.format(river), "output": "No"},
        "",
    ),
    "template": (lambda river, n: {"article": PASSAGE.format(river), "note": n}, "{note}: {article}"),
    "question": (lambda river, n: {"context": "N/A", "problem": f"{river}?", "solution": f"Way {n}."}, ""),
}


@pytest.mark.parametrize("shared", TWINS)
def test_records_that_share_a_passage_are_held_out_together(tmp_path, shared):
    record, template = TWINS[shared]
    path = write_records(tmp_path / "c.jsonl", [record(river, n) for river in RIVERS for n in range(3)])
    data = DataConfig(path=path, template=template)

    def rivers(documents):
        return [river for document in documents for river in RIVERS if river in document.text]

    corpus = Corpus(data, token_starts, 0, 5)
    held = rivers(piece for (piece,) in corpus.held_out)
    assert set(rivers(corpus.documents(0, 40))) == set(RIVERS) - set(held)
    assert corpus.held_out_firsts == [held.index(river) for river in held]


def test_the_fingerprint_of_records_with_a_passage_never_changes(tmp_path):
    """Runs have stored it."""
    path = write_records(tmp_path / "c.jsonl", [TWINS["context"][0]("Arno", 1)])
    assert Corpus(DataConfig(path=path), token_starts, 0).fingerprint == "37029546eba4ee24"
