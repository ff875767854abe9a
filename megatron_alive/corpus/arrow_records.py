"""Streams the rows of Parquet and Arrow files."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from megatron_alive.errors import UserError

BATCH_ROWS = 64

Needed = Callable[[list[str]], list[str]]


def arrow_records(path: Path, needed: Needed) -> Iterator[tuple[str, dict[str, Any]]]:
    """Only the `needed` columns are read."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as file:
            signature = file.peek(6)[:6]
            if signature.startswith(b"PAR1"):
                table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                batches = table.iter_batches(BATCH_ROWS, columns=needed(table.schema_arrow.names), use_threads=False)
            else:
                file.seek(8 if signature == b"ARROW1" else 0)  # Arrow's file format is a stream after this mark.
                batches = (batch.select(needed(batch.schema.names)) for batch in pa.ipc.open_stream(file))
            yield from numbered(row for batch in batches for row in batch.to_pylist())
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole Parquet or Arrow file: {error}") from None


def numbered(rows: Iterable[dict[str, Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    return ((f"row {number}", row) for number, row in enumerate(rows, start=1))
