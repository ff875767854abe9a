"""Every form of a file must give the same documents, or its cause."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import math
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from megatron_alive.config.schema import DataConfig
from megatron_alive.corpus import index, readers, source

TEXTS = ['He said, "é; 東京".', "two\n\n  paragraphs\u2028", "007", "NA"]
ROWS = [{"id": number, "text": text} for number, text in zip([1, "b", None, 4.5], TEXTS, strict=True)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(texts=TEXTS, header=("id", "text"), **dialect):
    output = io.StringIO()
    csv.writer(output, lineterminator="\n", **dialect).writerows([header, *([1, t][-len(header) :] for t in texts)])
    return output.getvalue()


FORMS = {
    "a.jsonl": JSONL,
    "blank-lines.JSONL": "\n" + JSONL.replace("}\n", "}\n \n").rstrip(),
    "other-case.ndjson": JSONL.replace('"text"', '"Text"'),
    "lines.json": JSONL,
    "list.jsonl": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "one-after-another.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "texts.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "by-id.json": json.dumps(dict(enumerate(ROWS))),
    "columns.json": json.dumps({"text": TEXTS}),
    "pandas.json": json.dumps({"text": dict(enumerate(TEXTS))}),
    "split.json": json.dumps({"columns": ["text"], "index": [0, 1, 2, 3], "data": [[text] for text in TEXTS]}),
    "no-suffix": JSONL,
    "named.json": json.dumps({"name": "My corpus", "poems": ROWS}),
    "paged.json": json.dumps({"paging": {"page": 1, "per_page": 9, "total": 4, "next": None}, "data": ROWS}),
    "table.json": pd.DataFrame({"text": TEXTS}).to_json(orient="table"),
    "a.csv": table(),
    "semicolons.CSV": table(delimiter=";"),
    "a.tsv": table(delimiter="\t"),
    "one-column.csv": table(header=[" TEXT "]),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "title.csv": "Export, December\n,\n\n" + table() + ",\n\n",
    "usual-title.csv": "Content,\nText\nSource:,here\n" + table(),
    "late.csv": "\n" * 40 + table(),
    "titled.json": json.dumps({"title": "My corpus", "documents": ROWS}),
    "excel.csv": "sep=;\n" + table(delimiter=";"),
    "joined.csv": table(TEXTS[:2]) + table(TEXTS[2:]),
}
SAVINGS = {
    "utf-8": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
}
PACKINGS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstandard.compress}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_however_it_was_saved(read, name):
    for saving, encode in SAVINGS.items():
        assert read(name, encode(FORMS[name])) == TEXTS, saving


@pytest.mark.parametrize("name", ["a.txt", "a.MD"])
def test_a_text_file_is_one_document(read, name):
    for encode in SAVINGS.values():
        assert read(name, encode("\n# Title é\n\n    code\n\n")) == ["# Title é\n\n    code"]


@pytest.mark.parametrize("suffix", PACKINGS)
def test_compressed_files_whole_joined_or_truncated(read, suffix):
    packed = PACKINGS[suffix](JSONL.encode())
    assert read(f"a.jsonl{suffix}", packed + packed) == TEXTS * 2
    assert read(f"a.csv{suffix.upper()}", PACKINGS[suffix](table().encode("utf-16"))) == TEXTS
    assert "cannot be read" in read(f"a.jsonl{suffix}", packed[:-5], status=2)


def test_parquet_and_arrow(read):
    rows = pa.table({"Text": [*TEXTS, None], "other": [[1]] * 5})
    pq.write_table(rows, "a.parquet", row_group_size=2)
    for name, writer in (("stream.arrow", pa.ipc.new_stream), ("file.arrow", pa.ipc.new_file)):
        with writer(name, rows.schema) as file:
            file.write_table(rows)
    assert read("a.parquet") == read("stream.arrow") == read("file.arrow") == TEXTS
    assert "not a whole Parquet" in read("cut.parquet", Path("a.parquet").read_bytes()[:-9], status=2)


def test_values_of_arrows_json_type_are_parsed_at_any_depth(read):
    spelled = pa.array(map(json.dumps, TEXTS), pa.json_())
    pages = pa.ListArray.from_arrays(range(5), pa.StructArray.from_arrays([spelled], ["words"]))
    pq.write_table(pa.table({"text": spelled, "pages": pages}), "a.parquet")
    assert read("a.parquet") == read("a.parquet", None, "data.column=pages.0.words") == TEXTS


def test_arrows_padding_enters_no_chat_but_is_still_a_null_to_a_path(read):
    def row(arguments, result, meta):
        call = {"type": "function", "function": {"name": "look_up", "arguments": arguments}}
        turns = [
            {"role": "user", "content": [{"type": "text", "text": "When is the next ferry?"}]},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": [result]},
            {"role": "assistant", "content": [{"type": "text", "text": "Soon."}]},
        ]
        return {"messages": turns, "meta": meta}

    rows = [row({"to": {"pier": 2}}, {"hour": 9}, {"a": "A."}), row({"to": {"town": "Oban"}, "n": 1}, {"day": 3}, {})]
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    assert read("a.parquet") == read("a.json", json.dumps(rows))
    assert read("a.parquet", None, "data.column=meta.a") == ["A."]


@pytest.mark.parametrize("shape", ["rows", "list", "stream"])
def test_a_small_file_that_unpacks_to_gigabytes_is_refused_before_it_does(read, shape):
    texts = pa.DictionaryArray.from_arrays([0] * 3000, ["All aboard. " * 100_000])
    rows = pa.table({"text": pa.ListArray.from_arrays([0, 3000], texts) if shape == "list" else texts})
    if shape == "stream":
        with pa.ipc.new_stream("a.arrow", rows.schema) as file:
            file.write_table(rows)
    else:
        pq.write_table(rows, "a.parquet", compression="zstd", store_schema=False)
    assert "unpacks to 3,433 MB. The limit is 256 MB" in read("a.*", status=2)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "id,text\n1,a" + ";," * 2_000_001, "line 2 starts a row with more than the 2,000,000 delimiters"),
        ("a.tsv", "id\ttext\n1\ta" + ('\t"\n"' + "\t" * 900_000) * 3, "delimiters"),
        ("a.csv", "id,text" + "," * 300_000 + "\n1,a", "characters that a header may"),
        ("a.jsonl", '{"text": "a", "b": [' + "{}," * 4_000_000 + "1]}", "over 4,000,000 lists and objects"),
    ],
    ids=range(4),
)
def test_a_record_of_millions_of_empty_parts_is_refused(read, name, content, cause):
    assert cause in read(name, content, status=2)


def test_brackets_in_a_text_are_no_lists(read, monkeypatch):
    monkeypatch.setattr(readers, "MAX_CONTAINERS", 5)
    assert read("a.json", json.dumps([{"text": '\\" [{' * 9}])) == ['\\" [{' * 9]


@pytest.mark.parametrize("name", ["pieces", "offsets", "starts", "summary.json"])
def test_a_cached_index_that_is_cut_short_or_incomplete_is_built_again(tmp_path, monkeypatch, name):
    monkeypatch.setattr(index, "KEPT_FROM_BYTES", 0)
    (tmp_path / "a.jsonl").write_text(JSONL)

    def texts():
        opened = index.Index(source.Source(DataConfig(path=str(tmp_path / "a.jsonl"))), tmp_path / "cache")
        return [opened.document(number)[0].text for number in range(len(TEXTS))]

    texts()
    (file,) = tmp_path.glob(f"cache/*/{name}")
    for damage in (lambda: file.write_bytes(file.read_bytes()[:-3]), lambda: file.write_bytes(b""), file.unlink):
        damage()
        assert texts() == TEXTS


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(st.lists(st.text('ab ,;"\n\t|é{]\\', min_size=1).filter(lambda text: text.strip()), min_size=1))
def test_any_texts_come_back_also_across_the_edges_of_blocks(read, monkeypatch, texts):
    monkeypatch.setattr(readers, "BLOCK", 3)
    assert read("a.json", json.dumps([{"text": text, "n": 12345} for text in texts], indent=1)) == texts
    assert read("a.csv", table(texts)) == read("a.csv", table(texts, delimiter=";")) == texts


def test_a_long_text_file_is_read_in_blocks_that_end_at_paragraphs(read, monkeypatch):
    monkeypatch.setattr(source, "TEXT_BLOCK", 50)
    text = "\n\n".join(f"This is paragraph {number}." for number in range(40))
    documents = read("a.txt", text)
    assert len(documents) > 5
    assert "\n\n".join(documents) == text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n{"text": "c"}', "a.jsonl, line 3 is not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2 is not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', "line 2 has no 'text'. Its columns are: body"),
        ("a.jsonl", '{"words": "a", "id": 1}', "no column with a usual name. Its columns are: words, id"),
        ("a.jsonl", '{"id": 1, "text": {"a": 1}}', "should be text"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\xe9"}', "line 2 is not text in UTF-8"),
        ("a.txt", "два слова".encode("utf-16-le"), "line 1 is not text in UTF-8"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b",}\n' + '{"text": "c"}\n' * 9, """line 2 is not JSON (Expecting"""),
        ("a.json", '[{"text": "a"}]]', "line 1 is not JSON"),
        ("a.arrow", b"PAR1" * 9, "not a whole Parquet or Arrow file"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "ends before its list does"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,a,b\n', "line 4 has 3 field(s), but the header has 2"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3 has a quotation mark that is not closed"),
        ("a.csv", "Title\nid;words\n1;a\n", "Its columns are: id, words"),
        ("a.txt", b"\x89PNG\r\n\x1a\n\0\0", "is not text"),
        ("my paper.odt", b"PK", "Convert it with: pandoc '/"),
        ("a.csv", "id,text\n1,\n", "holds no document"),
        ("a.csv", "type,abstract\nbook,a\narticle,b\nbook,c\n", "Its columns are: type, abstract"),
        ("a.docx", b"PK", "pandoc"),
    ],
)
def test_a_bad_file_is_refused_with_its_place_and_cause(read, name, content, cause):
    assert cause in read(name, content, status=2)


@pytest.mark.parametrize(("name", "row"), [("a.tsv", "1\t{}\n"), ("a.csv", "{}\n")])
def test_tabs_or_one_column_without_any_quoting(read, name, row):
    texts = ['"Hello," she said.', "In this passage, context, and more", '"Open', "plain", 'a 5" nail']
    assert read(name, "".join(map(row.format, ["text", *texts]))) == texts
    if name == "a.tsv":
        assert "what may be rows" in read(name, 'id\ttext\n1\t"Open\n2\tshut"\n', status=2)
        assert read(name, 'id\ttext\n1\t"Open\n2\tshut"\n3\t"So," he said\n') == ['"Open', 'shut"', '"So," he said']


def test_another_encoding_is_never_guessed_but_can_be_named(read):
    assert "data.encoding" in read("a.csv", "text\ncafé\n".encode("cp1252"), status=2)
    assert read("a.csv", None, "data.encoding=cp1252") == ["café"]


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.csv", "text\n")])
def test_a_record_past_the_limit_is_refused_without_reading_it_all(read, monkeypatch, name, start):
    monkeypatch.setattr(readers, "BLOCK", 100)
    monkeypatch.setattr(readers, "MAX_RECORD", 1000)
    # The bytes at the end would give another error.
    assert "larger than the 64 MB" in read(name, (start + "a" * 100_000).encode() + b"\xff", status=2)


def test_a_list_past_the_limit_is_streamed_and_must_be_whole(read, monkeypatch):
    monkeypatch.setattr(readers, "BLOCK", 100)
    monkeypatch.setattr(readers, "MAX_RECORD", 1000)
    for indent in (None, 2):
        whole = json.dumps(ROWS * 50, indent=indent, ensure_ascii=False)
        assert read("a.json", whole) == read("a.json", whole.encode("utf-16")) == TEXTS * 50
        assert "ends before its list does" in read("a.json", whole[:-1], status=2)
    assert "larger than the 64 MB" in read("a.json", json.dumps({"data": ROWS * 50}, indent=2), status=2)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("nan.json", '[{"text": "a", "n": NaN}, {"text": NaN}, {"text": "b"}]'),
        ("last-comma.json", '[\n{"text": "a"},\n{"text": "b"},\n]\n'),
        ("joined.jsonl", '{"text": "a"}\ufeff{"text": "b"}\n'),
        ("unpacked.jsonl.gz", '{"text": "a"}\n{"text": "b"}\n'),
        ("comma-in-a-name.csv", "price, EUR;text\n1,5;a\n2,5;b\n"),
        ("index.csv", ",text\n0,a\n1,b\n"),
        ("spaces.csv", 'id, text\n1, "a"\n2, b\n'),
        ("notes-above.csv", "Author,Somebody\nSource,Web\nid,text,year\n1,a,2020\n2,b,2021\n"),
    ],
)
def test_other_ways_in_which_files_are_written(read, name, content):
    assert read(name, content) == ["a", "b"]


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("text, kind\nOne.,article\nTwo.,text\nThree.,blog\n", ["One.", "Two.", "Three."]),
        ("text,0,1\nOne.,1,2\nanswer,text,x\n", ["One.", "answer"]),
        ("text\nOne.\ntitle,body\nThree.\n", ["One.", "title,body", "Three."]),
        ("text,tags (a;b)\nOne.,x\n", ["One."]),
        ("Text, as exported\nid,text\n1,One.\n", ["One."]),
        ("Text\n\nid,text\n1,One; and more.\n2,Two.\n", ["One; and more.", "Two."]),
    ],
)
def test_neither_a_row_nor_a_title_is_taken_for_the_header(read, content, texts):
    assert read("a.csv", content) == texts


def test_a_streamed_file_may_hold_hashes_nan_and_objects_in_a_row(read, monkeypatch):
    monkeypatch.setattr(readers, "BLOCK", 64)
    monkeypatch.setattr(readers, "MAX_RECORD", 256)
    records = [
        {"text": f"Text {n}.", "hash": 2**64 - 1, "score": 0.5, "loss": math.nan, "best": -math.inf} for n in range(20)
    ]
    for content in (json.dumps(records), "\n".join(json.dumps(record, indent=1) for record in records)):
        assert read("a.json", content) == [record["text"] for record in records]


def test_folders_and_globs_and_what_is_left_out(alive, read, tmp_path):
    (tmp_path / "c [1]/sub").mkdir(parents=True)
    files = {"b.jsonl": '{"text": "b"}\n{"text": " "}', "sub/a.txt": "a", "README.md": "x", "p.pdf": "", ".h.txt": "x"}
    for name, content in files.items():
        (tmp_path / "c [1]" / name).write_text(content)
    assert read("c [1]") == ["b", "a"]
    assert read("c*/**/*.txt") == ["a"]
    assert "matches none" in read("*.csv", status=2)
    stats = alive("corpus", "c [1]", "--stats", "run.steps=3")[1]
    for words in (
        "documents   2 (0 with a question; 1 empty",
        "chunks      2",
        "epochs      12.00",
        "p.pdf is empty",
        "README",
    ):
        assert words in stats


def test_a_dataset_by_name_goes_through_the_datasets_library(read, tmp_path, monkeypatch):
    """The library takes a folder for a name too, which spares the network."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (tmp_path / "owner/name").mkdir(parents=True)
    pq.write_table(pa.table({"text": TEXTS}), "owner/name/train.parquet")
    assert read("hf:owner/name") == TEXTS
    assert "Unknown split" in read("hf:owner/name", None, "data.split=test", status=2)
    assert "could not be loaded from the hub" in read("nobody/nothing", status=2)


COMMENTS = [{"text": "First!"}, {"text": "Nice."}]
STORY = "The ferry leaves at dawn and returns at dusk."


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_list_inside_a_record_never_replaces_it(read, name):
    assert read(name, json.dumps({"text": STORY, "comments": COMMENTS})) == [STORY]
    assert "columns are: story, comments" in read(name, json.dumps({"story": STORY, "comments": COMMENTS}), status=2)
    turns = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "At dawn."}]
    assert "columns are: id, log" in read(name, json.dumps({"id": 1, "log": turns}), status=2)


@pytest.mark.parametrize("beside", [{"story": STORY}, {"paragraphs": [STORY]}, {"page": {"words": STORY}}])
@pytest.mark.parametrize(("name", "table"), [("a.json", "items"), ("a.json", "links"), ("a.jsonl", "results")])
def test_prose_beside_a_list_needs_a_setting(read, name, table, beside):
    assert f"data.records={table}" in read(name, json.dumps(beside | {table: COMMENTS}), status=2)
    assert read(name, None, f"data.records={table}") == ["First!", "Nice."]
    assert "has no such list" in read(name, None, "data.records=other", status=2)
    assert read(name, json.dumps({"description": STORY, "data": COMMENTS})) == ["First!", "Nice."]


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False) | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(st.lists(st.fixed_dictionaries({"value": JSON_VALUES}), min_size=2), st.integers(1, 9))
def test_any_json_is_parsed_as_a_whole_would_be_wherever_the_blocks_end(tmp_path, monkeypatch, records, block):
    monkeypatch.setattr(readers, "BLOCK", block)
    lines = "".join(json.dumps(record) + "\n" for record in records)
    for content, unit in ((json.dumps(records), "record"), (lines, "line")):
        (tmp_path / "a.json").write_text(content)
        expected = [(f"{unit} {number}", record) for number, record in enumerate(records, start=1)]
        assert list(readers.json_records(tmp_path / "a.json", "", bool)) == expected


def test_an_object_that_may_be_a_record_or_a_wrapper(read):
    assert "may be one record" in read("a.json", json.dumps({"text": STORY, "documents": COMMENTS}), status=2)
    assert read("a.jsonl", json.dumps({"text": ["One.", "Two."]})) == ["One.\nTwo."]


def test_quoted_fields_with_tabs_and_line_breaks(read):
    texts = ["all:\n\tmake", "Yours,\n\tAda\n\tBea", 'a "b"\tc']
    assert read("a.tsv", table(texts, delimiter="\t")) == texts
    assert read("a.tsv", table(texts, header=['say "a;b|c"', "text"], delimiter="\t")) == texts
    assert read("a.csv", '"a;b",text\n1,one\n') == read("a.csv", "yes|no,text\n1,one\n") == ["one"]


def test_an_item_past_the_limits_in_a_streamed_list_is_refused(read, monkeypatch):
    monkeypatch.setattr(readers, "BLOCK", 100)
    monkeypatch.setattr(readers, "MAX_RECORD", 1000)
    assert "larger than the 64 MB" in read("a.json", json.dumps([*ROWS * 50, {"text": "a" * 5000}]), status=2)
    assert "larger than the 64 MB" in read("a.json", "[" * 1200 + "]" * 1200, status=2)


@pytest.mark.parametrize("pattern", ["set", "set/**/*.txt", "set/**", "se?/**/**/*.txt", "set/*"])
def test_links_give_each_file_once(read, tmp_path, pattern):
    (tmp_path / "set/2024").mkdir(parents=True)
    (tmp_path / "elsewhere").mkdir()
    for name in ("set/2024/a.txt", "elsewhere/b.txt"):
        (tmp_path / name).write_text(Path(name).stem)
    links = {"latest": "2024", "2024/again": ".", "2024/up": "..", "same.txt": "2024/a.txt", "z": "../elsewhere"}
    for name, target in links.items():
        (tmp_path / "set" / name).symlink_to(target)
    assert sorted(read(pattern)) == ["a", "b"]


def test_a_link_to_a_folder_above_is_not_followed_and_a_dangling_one_is_named(read, tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/a.txt").write_text("a")
    (tmp_path / "private.txt").write_text("no part of it")
    (tmp_path / "set/parent").symlink_to("..")
    assert read("set") == read("set/**/*.txt") == ["a"]
    for target in ("moved.jsonl", "b.jsonl"):
        (tmp_path / "set/b.jsonl").symlink_to(target)
        for pattern in ("set", "set/*.jsonl", "set/b.jsonl"):
            assert f"is a link to {target}" in read(pattern, status=2)
        (tmp_path / "set/b.jsonl").unlink()
