"""A migration: lets a run go on although the release that it began with made other documents of the same files.

A run stores a fingerprint of its documents, and none of its files. Where the reading has changed, the files count as
the same if the settings name them as before and none was written since. The documents that were held out are known
from the questions in the run's first answers.
"""

import re
from collections.abc import Callable
from typing import Any

from megatron_alive.base.json_files import read_lines
from megatron_alive.config.benchmarks import HELD_OUT
from megatron_alive.config.keys import DEFAULTS, flatten
from megatron_alive.config.schema import DataConfig, EvalConfig
from megatron_alive.corpus.index import VERSION
from megatron_alive.corpus.stream import Corpus
from megatron_alive.records.folder import RunFolder, by_step
from megatron_alive.records.saved_config import read_saved_settings

# A question was made of a document if the document has this share of its words, by their length.
SHARED_WORDS = 0.7
_WORD = re.compile(r"[^\W_]+")
_ESCAPE = re.compile(r"\\(?:u[0-9a-f]{4}|[nrt])")  # Earlier releases left some texts as JSON spells them.


def holding_out_as_before(
    corpus: Corpus, holding_out: Callable[..., Corpus], settings: EvalConfig, run: RunFolder
) -> Corpus:
    """Returns the corpus with as many documents held out as the run began with. `holding_out` opens it again.

    `eval.heldout_share` counts the records that share a passage, and another reading finds other passages.
    """
    if settings.heldout_share == 1 or len(corpus.indexes) > 1 or not run.saved_step():
        return corpus
    wanted = settings.heldout_documents, settings.heldout_share
    began_otherwise = any(
        _was_read_otherwise(saved, corpus)
        and (saved.get("eval.heldout_documents"), saved.get("eval.heldout_share")) == wanted
        for saved in (read_saved_settings(run, file) for file in (run.config, *run.earlier_configs()))
    )
    if not began_otherwise:
        return corpus
    most = min(settings.heldout_documents, corpus.indexes[0].summary.documents - 1)
    number = _documents_asked_about(holding_out(held_out=most), run)
    return holding_out(held_out=number) if number and number != len(corpus.held_out) else corpus


def is_only_read_anew(corpus: Corpus, data: DataConfig, run: RunFolder) -> bool:
    """Tells whether the run had other documents only through its release, and held out the ones that this does."""
    saved = read_saved_settings(run)
    if not _was_read_otherwise(saved, corpus):
        return False
    for key, value in flatten({"data": data.model_dump(mode="json")}).items():
        before = saved.get(key, DEFAULTS[key])
        if key == "data.sources":
            before = DataConfig(sources=before).model_dump(mode="json")["sources"]
        if key != "data.cache" and before != value:
            return False
    started = run.config.stat().st_mtime_ns  # It is written at every start, once the corpus has been read.
    if any(index.source.last_modified() >= started for index in corpus.indexes):
        return False
    number = _documents_asked_about(corpus, run)
    # Within a share, more documents may fit than did, and the run may have trained on those.
    return number is not None and (saved["eval.heldout_share"] == 1 or number == len(corpus.held_out))


def _was_read_otherwise(saved: dict[str, Any], corpus: Corpus) -> bool:
    fingerprint = saved.get("written_by.fingerprints.corpus", corpus.fingerprint)
    return saved.get("written_by.reading") != VERSION and fingerprint != corpus.fingerprint


def _documents_asked_about(corpus: Corpus, run: RunFolder) -> int | None:
    """Returns how many of the held-out documents, from the first, it takes to find all the run's first questions.

    Returns None if one of those is of no held-out document.
    """
    files = (run.answers_file(step, HELD_OUT) for step in by_step(run.answers))
    answers = next(filter(None, map(read_lines, files)), [])
    # Without their spaces, since a reading may have joined words that another keeps apart.
    texts = ["".join(word for piece in document for word in _words(piece.text)) for document in corpus.held_out]
    saved = DEFAULTS | read_saved_settings(run)
    ours = _words(f"{saved['selfplay.mask']} {saved['prompts.question']}")
    number = 0
    for first, question in {(answer.get("group", 0), answer["question"]) for answer in answers}:
        words = set(_words(_ESCAPE.sub(" ", question))).difference(ours)
        enough = SHARED_WORDS * sum(map(len, words))
        places = range(first, len(texts))  # A question has the number of the first document in its group.
        found = next((at for at in places if sum(len(word) for word in words if word in texts[at]) >= enough), None)
        if found is None:
            return None
        number = max(number, found + 1)
    return number


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())
