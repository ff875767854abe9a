"""A run that began when a record's passage was dropped goes on, and keeps the same records out of training."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from megatron_alive import load_config
from megatron_alive.base.json_files import encode_lines
from megatron_alive.config.keys import with_values
from megatron_alive.driver.earlier_reading import is_only_read_anew
from megatron_alive.driver.inputs import open_corpus
from megatron_alive.evaluation.heldout import choose_masks
from megatron_alive.records.folder import RunFolder
from megatron_alive.records.saved_config import write_config
from tests.corpus.test_chunking import token_starts

CORPUS = Path("corpus.jsonl")
TOKENIZER = SimpleNamespace(token_starts=token_starts)


def name(number):
    return "".join("bcdfghjklm"[int(digit)] + "a" for digit in f"{number * 7919 % 10**4:04}")


RECORDS = [
    {
        "passage": f"The harbour of {name(number // 4)}port has a long stone pier.",
        "question": f"Does {name(number)}boat reach {name(number + 100)}isle before {name(number + 200)}ship?",
        "answer": f"{name(number + 300)}",
    }
    for number in range(60)
]


def write(records):
    CORPUS.write_bytes(encode_lines(records))
    os.utime(CORPUS, (1e9, 1e9))


def begin(share):
    """Leaves a run as an earlier release did, and returns its config and the questions that it held out."""
    settings = "model.path=m", f"data.path={CORPUS}", "run.dir=run", "eval.heldout_documents=8"
    config, run = load_config(*settings, f"eval.heldout_share={share}"), RunFolder("run")
    write([{"question": record["question"], "answer": record["answer"]} for record in RECORDS])
    corpus = open_corpus(config, TOKENIZER)
    answers = [{"group": task.document, "question": task.masked.query} for task in choose_masks(config, corpus)]
    run.answers_file(0, "heldout").parent.mkdir(parents=True)
    run.answers_file(0, "heldout").write_bytes(encode_lines(answers))
    write_config(run, config, {"corpus": corpus.fingerprint})
    lines = run.config.read_text().splitlines(keepends=True)
    run.config.write_text("".join(line for line in lines if not line.startswith("  reading:")))
    (run.checkpoints / "step_000002").mkdir(parents=True)
    write(RECORDS)
    return config, [piece.question for (piece,) in corpus.held_out]


def goes_on(config):
    return is_only_read_anew(open_corpus(config, TOKENIZER, RunFolder("run")), config.data, RunFolder("run"))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("share", [1, 0.1])
def test_it_goes_on_and_never_trains_on_what_it_held_out(share):
    config, held_out = begin(share)
    assert goes_on(config)
    for _ in range(2):  # Resuming writes its config again.
        corpus = open_corpus(config, TOKENIZER, RunFolder("run"))
        assert all(old in piece.text for old, (piece,) in zip(held_out, corpus.held_out, strict=True))
        trained = " ".join(document.text for document in corpus.documents(0, 120))
        assert "stone pier" in trained and not any(question in trained for question in held_out)
        write_config(RunFolder("run"), config, {"corpus": corpus.fingerprint})


def test_a_file_that_was_written_since_or_is_read_by_other_settings_is_a_change():
    config, _ = begin(1)
    assert not goes_on(with_values(config, {"data.column": "passage"}))
    CORPUS.write_text(CORPUS.read_text().replace("stone", "wooden"))
    assert not goes_on(config)


def test_so_is_an_old_file_in_which_other_records_would_be_held_out():
    config, _ = begin(1)
    write(reversed(RECORDS))
    assert not goes_on(config)
