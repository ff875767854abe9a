"""Opens a file as text, whatever its compression, byte-order mark and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import zstandard

from megatron_alive.corpus.document import MAX_RECORD, TOO_LARGE
from megatron_alive.errors import UserError

# UTF-32's mark begins with UTF-16's.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_UNDECODED = re.compile("[\0\udc80-\udcff]")


class Text:
    """Counts lines as it is read, so that bytes that are no text can be named by theirs."""

    def __init__(self, path: Path, file: io.TextIOWrapper) -> None:
        self.path, self._file, self.line = path, file, 1

    def read(self, size: int) -> str:
        return self._checked(self._file.read(size))

    def lines(self) -> Iterator[str]:
        while line := self._file.readline(MAX_RECORD):
            if len(line) == MAX_RECORD:
                raise UserError(f"{self.path}, line {self.line} {TOO_LARGE}.")
            yield self._checked(line)

    def _checked(self, text: str) -> str:
        if (not text.isascii() or "\0" in text) and (bad := _UNDECODED.search(text)):
            advice = "It holds a zero byte." if bad[0] == "\0" else "Name its encoding, such as data.encoding=cp1252."
            line = self.line + text.count("\n", 0, bad.start())
            raise UserError(f"{self.path}, line {line} is not text in {self._file.encoding.upper()}. {advice}")
        self.line += text.count("\n")
        return text


class _Zstd(io.RawIOBase):
    """zstandard's own reader takes a truncated file for a whole one."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file, self._pending = file, memoryview(b"")
        self._frame: Any = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._pending:
            is_between_frames = self._frame is None or self._frame.eof
            packed = (self._frame.unused_data if self._frame and self._frame.eof else b"") or self._file.read(2**14)
            if not packed:
                if is_between_frames:
                    return 0
                raise EOFError("it ends too early")
            if is_between_frames:
                self._frame = zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj()
            self._pending = memoryview(self._frame.decompress(packed))
        size = min(len(buffer), len(self._pending))
        buffer[:size], self._pending = self._pending[:size], self._pending[size:]
        return size


UNPACKERS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY|\x17rE)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda file: io.BufferedReader(_Zstd(file)),
}


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[Text]:
    try:
        with ExitStack() as stack:
            file = stack.enter_context(path.open("rb"))
            for signature, unpack in UNPACKERS.items():
                if re.match(signature, file.peek(8)):
                    file = stack.enter_context(unpack(file))
            name = _encoding(file.peek(1024)[:1024], encoding)
            yield Text(path, stack.enter_context(io.TextIOWrapper(file, name, errors="surrogateescape")))
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        raise UserError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _encoding(start: bytes, given: str) -> str:
    if marked := next((name for mark, name in MARKS.items() if start.startswith(mark)), None):
        return marked
    # Without a mark, UTF-16 shows in the zero bytes beside its ASCII characters.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if not given and max(even, odd) > 8 * min(even, odd) + len(start) // 16:
        return "utf-16-be" if even > odd else "utf-16-le"
    return given or "utf-8"
