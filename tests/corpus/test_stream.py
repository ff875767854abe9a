import gzip
import json

import pytest

from megatron_alive.corpus.jsonl import JsonLines
from megatron_alive.corpus.stream import Corpus
from tests.corpus.test_chunking import token_starts


def corpus(path, seed=0):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in [*"abcdefg", "", None]))
    return Corpus(JsonLines(str(path), "text"), 8, token_starts, seed)


def test_each_epoch_is_a_new_order_of_all_documents(tmp_path):
    stream = corpus(tmp_path / "c.jsonl")
    first, second = stream.documents(0, 7), stream.documents(7, 7)
    assert sorted(first) == sorted(second) == list("abcdefg")
    assert first != second
    assert first != corpus(tmp_path / "c.jsonl", seed=1).documents(0, 7)
    assert (stream.records, stream.empty_records) == (9, 2)


@pytest.mark.parametrize("start", [5, 6, 7, 8, 14])
def test_resuming_around_an_epochs_end_gives_the_same_documents(tmp_path, start):
    assert corpus(tmp_path / "c.jsonl").documents(start, 6) == corpus(tmp_path / "c.jsonl").documents(0, 20)[start:][:6]


def test_a_byte_order_mark_crlf_and_blank_lines_change_nothing(alive, tmp_path):
    (tmp_path / "c.jsonl").write_bytes('\ufeff{"text": "é\u2028a"}\r\n\r\n{"text": " "}\r\n{"text": "b"}'.encode())
    assert alive("corpus", tmp_path / "c.jsonl") == (0, '{"text": "é\u2028a"}\n{"text": "b"}\n', "")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"text": "a"}\n{"text": ', "line 2 is not JSON"),
        (b'{"body": "a", "id": 1}', "no 'text'. Set data.column to one of: body, id"),
        (b'{"text": ["a"]}', "should be text"),
        (b'{"text": "\xe9"}', "not UTF-8"),
        (gzip.compress(b'{"text": "a"}'), "gzip"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(alive, tmp_path, content, cause):
    (tmp_path / "c.jsonl").write_bytes(content)
    status, _, errors = alive("corpus", tmp_path / "c.jsonl")
    assert status == 2
    assert cause in errors
