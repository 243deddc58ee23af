"""From a text file's bytes, compressed or not, to pieces of records."""

import bz2
import io
import lzma
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
from zlib_ng import gzip_ng

from hopmill.errors import InputError
from pipeline.sources.archives import Bytes, DamagedFileError, InflateError
from pipeline.sources.tables.records import Dialect, Records, Text

SAMPLE_BYTES = 1 << 16
SAMPLE_LINES = 40
MAX_RECORD_BYTES = 1 << 23
SIP_BYTES = 1 << 10
UNPACKERS: dict[str, Any] = {
    "gz": gzip_ng.open,
    "gzip": gzip_ng.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zst": lambda file: pa.CompressedInputStream(file, "zstd"),
    "zstd": lambda file: pa.CompressedInputStream(file, "zstd"),
    "lz4": lambda file: pa.CompressedInputStream(file, "lz4"),
}
# How zips (.npz, .pt, .xlsx), pickles, HDF5, Arrow, ORC, Avro, SQLite, .xls and gzip begin.
BINARY_START = re.compile(
    rb"PK\x03|\x80[\x02-\x05]|\x89HDF|ARROW1|ORC[\x00-\x1f]|Obj\x01|SQLite f|\xd0\xcf\x11|\x1f\x8b"
)
BINARY_BYTES = re.compile(rb"\0\0\0\0")  # No text has these, even in UTF-16.


class _Sips(io.RawIOBase):
    """Gives a decompressor so little at a time that it cannot read far ahead."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(memoryview(buffer)[:SIP_BYTES])


class TextStream:
    """A file's text, as UTF-8."""

    def __init__(self, source: Bytes, encoding: str | None) -> None:
        self.name, self._source, self._encoding = source.name, source, encoding
        self._unpack = UNPACKERS.get(source.name.rpartition(".")[2].lower())
        self.is_seekable = not (self._unpack or encoding or source.sequential)

    def sample(self, size_bytes: int = SAMPLE_BYTES) -> tuple[bytes, bool]:
        """The first whole lines, and whether they are all that there are."""
        with self._open(0) as (stream, _):
            text = stream.read(size_bytes)
        if BINARY_START.match(text) or BINARY_BYTES.search(text, 0, 1000):
            raise InputError(
                f"{self.name} is not text, Parquet or a .npy array, which are the formats of a "
                "table. Save it as one of those: a compressed file needs its ending, such as "
                ".gz, and each array of an .npz a file of its own."
            )
        if not (is_whole := len(text) < size_bytes):
            text = text[: max(text.rfind(b"\n"), text.rfind(b"\r")) + 1]
            lines = sum(not line.startswith((b"#", b"%")) for line in text.splitlines())
            if lines < SAMPLE_LINES and size_bytes < MAX_RECORD_BYTES:
                return self.sample(4 * size_bytes)
            if not text:
                raise InputError(f"{self.name}, line 1: the line is over 8 MiB, the limit.")
        self._check(text, len(text), 1)
        return text, is_whole

    def share_of_lines(self, text_bytes: int) -> float:
        """Roughly what share of the file's lines are in the first so many bytes of its text."""
        source = self._source
        if self.is_seekable:  # Lines often grow as ids do, so those at the end are measured too.
            size = text_bytes // 4
            ends = source.read(text_bytes - size, size), source.read(source.size - size, size)
            early, late = (1 + max(map(text.count, b"\r\n")) for text in ends)
            return text_bytes / (text_bytes + (source.size - text_bytes) * (1 + late / early) / 2)
        # A decompressor takes a whole block before it gives any of it. So its input matches its
        # output only at the moments when it asks for more.
        with self._open(0, in_sips=True) as (stream, packed):
            given, taken, ratio = 0, 0, 0.0
            while given <= text_bytes and (text := stream.read(SAMPLE_BYTES)):
                if given and packed.tell() > taken:
                    ratio = taken / given
                given, taken = given + len(text), packed.tell()
        return min(text_bytes * (ratio or taken / given) / source.size, 1.0)

    def records(
        self, dialect: Dialect, piece_bytes: int, position: int = 0, line: int = 1
    ) -> Iterator[tuple[int, Records]]:
        """The records from this byte and line on, a piece at a time, with each piece's offset."""
        with self._open(position) as (stream, _):
            rest, is_last = b"", False
            while not is_last:
                room = np.empty(len(rest) + piece_bytes, np.uint8).data
                room[: len(rest)], added = rest, stream.readinto(room[len(rest) :])
                text, is_last = room[: len(rest) + added].toreadonly(), not added
                records = Records.split(text, dialect, is_last, line)
                self._check(text, records.size_bytes, line)
                if records.size_bytes:
                    yield position, records
                rest, line = bytes(text[records.size_bytes :]), records.next_line
                position += records.size_bytes
                if len(rest) > MAX_RECORD_BYTES:
                    raise InputError(
                        f"{self.name}, line {line}: the line is over 8 MiB, the limit, or has a "
                        "quote that is never closed."
                    )

    def _check(self, text: Text, size_bytes: int, first_line: int) -> None:
        try:
            if np.frombuffer(text, np.uint8).max(initial=0) > 127:  # ASCII needs no decoding.
                str(text[:size_bytes], "utf-8")
        except UnicodeDecodeError as error:
            line = first_line + len((bytes(text[: error.start]) + b".").splitlines()) - 1
            raise InputError(
                f"{self.name}, line {line}: this is not UTF-8 text. Save the file as CSV in "
                "UTF-8, or give its encoding in dataset.yaml, such as `encoding: cp1252` or, "
                "for Excel's Unicode Text, `encoding: utf-16`."
            ) from error

    @contextmanager
    def _open(self, position: int, in_sips: bool = False) -> Iterator[tuple[Any, Any]]:
        try:
            with self._source.open() as packed:
                packed.seek(position)
                stream: Any = packed
                if self._unpack:
                    stream = self._unpack(_Sips(packed) if in_sips else packed)
                if self._encoding:
                    stream = pa.transcoding_input_stream(
                        pa.input_stream(stream, compression=None), self._encoding, "utf-8"
                    )
                yield stream, packed
        except UnicodeError as error:
            raise InputError(f"{self.name} is not {self._encoding} text: {error}.") from error
        except (EOFError, OSError, InflateError, lzma.LZMAError) as error:
            if getattr(error, "errno", None):  # The disk failed, and not the decompressor.
                raise
            raise DamagedFileError(self.name, f"is cut off or damaged ({error})") from error
