"""Reads Parquet and Arrow files within bounds, and gives their rows the values that the same rows have in JSON."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from megatron_alive.base.errors import UserError
from megatron_alive.corpus.document import MAX_RECORD, TOO_LARGE

BATCH_ROWS = 64
BATCH_BYTES = 16 * 2**20
# A row group may unpack to this many bytes, or to so many times its size in the file if that is more.
MAX_UNPACKED = 256 * 2**20
MAX_EXPANSION = 1000
VALUE_BYTES = 32  # about what a value takes in Python, however little it takes in the file
# A larger column of a row group is no dictionary of a few long texts, so its metadata tells its size.
MEASURED_BYTES = 8 * 2**20
ROLE_KEYS = {"role", "from"}  # An object that has one of these is a turn of a chat.

Needed = Callable[[list[str]], list[str]]  # picks the columns to read
Restore = Callable[[Any], Any]


def arrow_rows(path: Path, needed: Needed) -> Iterator[dict[str, Any]]:
    """Yields the rows of a Parquet or Arrow file. Only the columns that `needed` picks are read."""
    from pyarrow import ArrowException

    try:
        with path.open("rb") as file:
            batches = _stream_batches if path.suffix.lower() == ".arrow" else _parquet_batches
            yield from rows_of(path, batches(path, file, needed))
    except MemoryError:
        raise UserError(f"{path} takes more memory to unpack than there is. Write it in smaller row groups.") from None
    except (ArrowException, OSError, UnicodeDecodeError, OverflowError) as error:
        raise UserError(f"{path} is not a whole Parquet or Arrow file: {error}") from None


def rows_of(name: object, batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """Yields the rows of batches that have one schema. `name` is what messages call their source."""
    number, restorers = 0, None
    for batch in batches:
        if restorers is None:
            restorers = _restorers(batch.schema, in_turn=False)
        step = 1 if batch.nbytes > BATCH_BYTES else BATCH_ROWS
        for start in range(0, len(batch), step):
            rows = batch.slice(start, step)
            if step == 1 and rows.nbytes > MAX_RECORD and sum(map(_unpacked_bytes, rows.columns)) > MAX_RECORD:
                raise UserError(f"{name}, row {number + 1} {TOO_LARGE}.")
            for row in rows.to_pylist():
                number += 1
                try:
                    yield _restored(row, restorers)
                except (ValueError, RecursionError):
                    raise UserError(f"{name}, row {number} has a value of the JSON type that is not JSON.") from None


def _parquet_batches(path: Path, file: IO[bytes], needed: Needed) -> Iterator[Any]:
    from pyarrow import parquet

    table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    columns = needed(table.schema_arrow.names)
    leaves = [number for number, names in enumerate(table.reader.column_paths) if names[0] in columns]
    as_dictionaries = parquet.ParquetFile(file, metadata=table.metadata, read_dictionary=leaves, pre_buffer=False)
    for group in range(table.num_row_groups):
        metadata = table.metadata.row_group(group)
        chunks = {leaf: metadata.column(leaf) for leaf in leaves}
        stored = sum(chunk.total_compressed_size for chunk in chunks.values())
        unpacked = sum(chunk.total_uncompressed_size + VALUE_BYTES * chunk.num_values for chunk in chunks.values())
        _check_expansion(path, stored, unpacked)
        for leaf, chunk in chunks.items():
            if _may_hide_its_size(chunk):
                (values,) = as_dictionaries.reader.read_row_group(group, [leaf], use_threads=False).columns
                unpacked += max(0, _unpacked_bytes(values) - chunk.total_uncompressed_size)
        _check_expansion(path, stored, unpacked)
        rows = max(1, min(BATCH_ROWS, BATCH_BYTES * metadata.num_rows // max(1, unpacked)))
        yield from table.iter_batches(rows, [group], columns, use_threads=False)


def _may_hide_its_size(chunk: Any) -> bool:
    """The metadata counts a text in a dictionary once, however many rows have it."""
    has_texts_in_dictionary = chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page
    could_be_large = chunk.total_uncompressed_size * chunk.num_values > BATCH_BYTES
    return bool(has_texts_in_dictionary and could_be_large and chunk.total_compressed_size <= MEASURED_BYTES)


def _stream_batches(path: Path, file: IO[bytes], needed: Needed) -> Iterator[Any]:
    from pyarrow import ipc

    file.seek(8 if file.read(6) == b"ARROW1" else 0)  # After this mark, the file is a stream.
    start = file.tell()
    for whole in ipc.open_stream(file):
        batch = whole.select(needed(whole.schema.names))
        _check_expansion(path, file.tell() - start, sum(map(_unpacked_bytes, batch.columns)))
        start = file.tell()
        yield batch


def _check_expansion(path: Path, stored: int, unpacked: int) -> None:
    if unpacked > max(MAX_UNPACKED, MAX_EXPANSION * stored):
        raise UserError(
            f"{path} has a row group of {stored:,} bytes that unpacks to {unpacked >> 20:,} MB. The limit is "
            f"{MAX_UNPACKED >> 20} MB, or {MAX_EXPANSION:,} times its size. Write it in smaller row groups."
        )


def _unpacked_bytes(values: Any) -> int:
    """Returns the size of an array in which each text of a dictionary is written out wherever it is used."""
    import pyarrow as pa
    from pyarrow import compute

    if isinstance(values, pa.ChunkedArray):
        return sum(map(_unpacked_bytes, values.chunks))
    if isinstance(values, pa.ExtensionArray):
        return _unpacked_bytes(values.storage)
    if isinstance(values, pa.StructArray):
        return sum(map(_unpacked_bytes, values.flatten()))
    if _is_list(values.type):
        return _unpacked_bytes(values.flatten())
    if isinstance(values, pa.DictionaryArray) and values.dictionary.type in (pa.string(), pa.binary()):
        return compute.sum(compute.binary_length(values.dictionary).take(values.indices)).as_py() or 0
    return int(values.nbytes)


def _is_list(kind: Any) -> bool:
    import pyarrow as pa

    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not isinstance(kind, pa.MapType)


def _restorers(fields: Iterable[Any], in_turn: bool) -> dict[str, Restore]:
    return {field.name: restore for field in fields if (restore := _restorer(field.type, in_turn))}


def _restored(values: dict[str, Any], restorers: dict[str, Restore]) -> dict[str, Any]:
    for name, restore in restorers.items():
        if values.get(name) is not None:
            values[name] = restore(values[name])
    return values


def _restorer(kind: Any, in_turn: bool) -> Restore | None:
    """Returns what undoes Arrow's way of storing a value of this type, or None if there is nothing to undo.

    Arrow stores a value of mixed types as JSON text, and a map as pairs. It also gives each object the keys of all the
    others, with nulls. Within a chat's turn these would enter the text. Elsewhere they stay, for paths to find.
    """
    import pyarrow as pa

    if isinstance(kind, pa.JsonType):
        return json.loads
    if isinstance(kind, pa.MapType):
        item = _restorer(kind.item_type, in_turn)
        return lambda pairs: {str(key): item(value) if item and value is not None else value for key, value in pairs}
    if _is_list(kind) and (part := _restorer(kind.value_type, in_turn)):
        return lambda values: [None if value is None else part(value) for value in values]
    if isinstance(kind, pa.StructType):
        parts = _restorers(kind, in_turn or not ROLE_KEYS.isdisjoint(kind.names))
        if in_turn:
            return lambda values: _restored({key: value for key, value in values.items() if value is not None}, parts)
        if parts:
            return lambda values: _restored(values, parts)
    return None
