"""Tells whether the documents that masks are scored in were held out of the run that trained a model."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_alive.config.schema import Config
from megatron_alive.corpus.stream import Corpus
from megatron_alive.records.folder import RunFolder
from megatron_alive.records.saved_config import read_saved_settings

_UNKNOWN = "It is not known whether it was trained on these documents:"


@dataclass(frozen=True)
class Exposure:
    held_out: bool | None  # None if that is not known
    sentence: str


NO_RUN = Exposure(None, f"{_UNKNOWN} it is not a run's export, checkpoint or snapshot.")


def run_around(model: str | Path) -> RunFolder | None:
    """Returns the run whose folder this is, or in whose folder it lies as an export, checkpoint or snapshot does."""
    if not os.path.isdir(Path(model).expanduser()):  # noqa: PTH112 (Path's own raises for a name that is too long)
        return None
    path = Path(model).expanduser().resolve()
    runs = map(RunFolder, (path, *path.parents[:2]))
    return next((run for run in runs if run.config.is_file() and run.metrics.is_file()), None)


def exposure(weights: Path, config: Config, corpus: Corpus) -> Exposure:
    """Compares the corpus's held-out documents with every config that the weights' run and its parents have had."""
    run = run_around(weights)
    if run is None or not (weights in (run.export, run.best) or weights.parent in (run.checkpoints, run.snapshots)):
        return NO_RUN
    verdict = Exposure(True, f"These documents were held out of the run in {run.path}.")
    visited = set()
    while run and run.path not in visited:
        visited.add(run.path)
        latest = read_saved_settings(run)
        for saved in (latest, *(read_saved_settings(run, path) for path in run.earlier_configs())):
            doubt = _doubt(run, saved, config, corpus)
            if doubt and doubt.held_out is False:
                return doubt
            verdict = doubt or verdict
        parent = latest.get("written_by.parent.run")
        run = run_around(parent) if parent else None
        if parent and run is None:
            return Exposure(None, f"{_UNKNOWN} its run branched from {parent}, whose run is not here.")
    return verdict


def _doubt(run: RunFolder, saved: dict[str, Any], config: Config, corpus: Corpus) -> Exposure | None:
    """Returns None if a run with these saved settings left out all the documents."""
    if saved.get("run.replay"):
        return Exposure(None, f"{_UNKNOWN} {run.path} replayed the samples of {saved['run.replay']}.")
    if saved.get("written_by.fingerprints.corpus") != corpus.fingerprint:
        return Exposure(None, f"{_UNKNOWN} {run.path} had another corpus, or read or mixed it in another way.")
    number, share = saved["eval.heldout_documents"], saved["eval.heldout_share"]
    if (number, share) == (config.eval.heldout_documents, config.eval.heldout_share):
        return None
    kept_out = set()
    if number:  # Which documents are held out does not depend on how they are cut into chunks.
        theirs = Corpus(config.data, lambda _text: [], seed=0, held_out=number, held_out_share=share)
        kept_out = {piece.text for document in theirs.held_out for piece in document}
    exposed = sum(any(piece.text not in kept_out for piece in document) for document in corpus.held_out)
    if not exposed:
        return None
    return Exposure(
        False,
        f"{exposed} of these {len(corpus.held_out)} documents were NOT held out of the run in {run.path}, which "
        f"trained with eval.heldout_documents={number}. The score may reflect what it memorised.",
    )
