"""Reads documents from a JSON Lines file, and finds them again by offset."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path

from megatron_alive.errors import UserError

SAMPLE = "builtin:sample"
MAX_LINE_BYTES = 64 * 2**20
OTHER_FORMATS = {
    b"\x1f\x8b": "is compressed with gzip; unpack it",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd; unpack it",
    b"PK\x03\x04": "is a zip archive; unpack it",
    b"PAR1": "is a Parquet file; convert it to JSON Lines",
    codecs.BOM_UTF16_LE: "is in UTF-16; convert it with `iconv -f utf-16 -t utf-8`",
    codecs.BOM_UTF16_BE: "is in UTF-16; convert it with `iconv -f utf-16 -t utf-8`",
}


class JsonLines:
    def __init__(self, path: str, column: str) -> None:
        self.path = Path(__file__).with_name("sample.jsonl") if path == SAMPLE else Path(path).expanduser()
        self.column = column
        if not path:
            raise UserError(f"data.path is not set. Give a JSON Lines file, or {SAMPLE}.")
        if not self.path.is_file():
            raise UserError(f"data.path is {path!r}, which is not a file.")

    def __iter__(self) -> Iterator[tuple[int, str]]:
        """Each line's offset and document, which may be empty."""
        try:
            file = self.path.open("rb")
        except OSError as error:
            raise UserError(f"{self.path} cannot be opened: {error.strerror}.") from None
        with file:
            for signature, advice in OTHER_FORMATS.items():
                if file.peek(4).startswith(signature):
                    raise UserError(f"{self.path} {advice}.")
            offset = 0
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), start=1):
                if line.removeprefix(codecs.BOM_UTF8).strip():
                    yield offset, self._document(line, f"line {number}")
                offset += len(line)

    def at(self, offset: int) -> str:
        with self.path.open("rb") as file:
            file.seek(offset)
            return self._document(file.readline(MAX_LINE_BYTES), f"byte {offset} (has the file changed?)")

    def _document(self, line: bytes, place: str) -> str:
        where = f"{self.path}, {place}"
        if len(line) == MAX_LINE_BYTES:
            raise UserError(f"{where} is longer than {MAX_LINE_BYTES >> 20} MB. Put one document on each line.")
        try:
            record = json.loads(line.decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise UserError(f"{where} is not UTF-8. Convert the file, for example with iconv.") from None
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too deeply nested")
            raise UserError(f"{where} is not JSON ({reason}). Each line must hold one whole JSON object.") from None
        if not isinstance(record, dict):
            raise UserError(f"{where} holds a {type(record).__name__}. Each line must hold one JSON object.")
        if self.column not in record:
            raise UserError(f"{where} has no {self.column!r}. Set data.column to one of: {', '.join(record)}.")
        text = "" if record[self.column] is None else record[self.column]
        if not isinstance(text, str):
            raise UserError(f"{where}: {self.column!r} should be text, but is a {type(text).__name__}.")
        # JSON can spell half of a surrogate pair, which no tokenizer accepts.
        return text.replace("\r\n", "\n").encode("utf-16", "surrogatepass").decode("utf-16", "replace")
