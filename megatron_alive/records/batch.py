"""What a step trains on and records. One that was generated ahead of its step waits in the checkpoint."""

import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson

from megatron_alive.base.terminal import warn
from megatron_alive.objective.samples import Sample
from megatron_alive.records.samples import encode_samples, read_samples

AHEAD = "ahead"


@dataclass(frozen=True)
class Batch:
    # As it ends, `asyncio.run` takes the repr of its result, which for a step's arrays takes seconds.
    samples: list[Sample] = field(repr=False)
    documents: int = 0  # taken from the corpus
    metrics: dict[str, float | None] = field(default_factory=dict)
    episodes: list[dict[str, Any]] = field(default_factory=list)  # those that are kept, as their lines
    example: str | None = None
    failing_outputs: dict[str, str] = field(default_factory=dict)  # one for each warning that an output can show
    probe: Sample | None = None  # one of the policy's outputs, with a weight of 0; a checkpoint does not keep it


def write_ahead(checkpoint: Path, batch: Batch) -> None:
    """Stores the next step's batch in a checkpoint, with a checksum of its samples."""
    folder = checkpoint / AHEAD
    folder.mkdir()
    samples = encode_samples(batch.samples)
    (folder / "samples.jsonl").write_bytes(samples)
    stored = {
        "samples": zlib.crc32(samples),
        "documents": batch.documents,
        "metrics": batch.metrics,
        "episodes": batch.episodes,
        "example": batch.example,
        "failing_outputs": batch.failing_outputs,
    }
    (folder / "batch.json").write_bytes(orjson.dumps(stored))


def read_ahead(checkpoint: Path) -> Batch | None:
    """Returns the batch that is stored in a checkpoint, or None if there is none or it is damaged."""
    folder = checkpoint / AHEAD
    if not folder.exists():
        return None
    try:
        saved = orjson.loads((folder / "batch.json").read_bytes())
        if zlib.crc32((folder / "samples.jsonl").read_bytes()) == saved["samples"]:
            samples = read_samples(folder / "samples.jsonl", vocabulary=2**31)
            shown = saved["example"], saved.get("failing_outputs", {})
            return Batch(samples, saved["documents"], saved["metrics"], saved["episodes"], *shown)
    except (OSError, ValueError, KeyError, TypeError):
        pass
    warn(f"{folder} is damaged, so the next step is generated again.")
    return None
