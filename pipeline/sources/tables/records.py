"""From a text file's bytes, compressed or not, to pieces of records."""

import bz2
import lzma
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from zlib_ng import gzip_ng

from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.kernels import text as kernels
from pipeline.sources.archives import Bytes, DamagedFileError, InflateError

TEXT_BYTES = 1 << 20
MAX_RECORD_BYTES = 1 << 23
UNPACKERS: dict[str, Any] = {
    "gz": gzip_ng.open,
    "gzip": gzip_ng.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zst": lambda file: pa.CompressedInputStream(file, "zstd"),
    "zstd": lambda file: pa.CompressedInputStream(file, "zstd"),
    "lz4": lambda file: pa.CompressedInputStream(file, "lz4"),
}


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoting: int = kernels.DOUBLED
    has_comments: bool = True


@dataclass(frozen=True)
class Records:
    """The whole records at the start of some text."""

    fields: pa.Array
    starts: NDArray[np.int32]  # Each record's first field.
    widths: NDArray[np.int32]
    lines: NDArray[np.int64]
    kinds: NDArray[np.uint8]
    size_bytes: int
    next_line: int

    @classmethod
    def split(cls, text: bytes, dialect: Dialect, is_last: bool, first_line: int = 1) -> "Records":
        characters, kinds = np.empty((2, len(text) + 2), np.uint8)
        offsets, starts, lines = np.empty((3, len(text) + 2), np.int32)
        count, used = kernels.split_records(
            np.frombuffer(text, np.uint8), is_last,
            ord(dialect.separator), dialect.quoting, dialect.has_comments,
            characters, offsets, starts, lines, kinds,
        )  # fmt: skip
        buffers = pa.py_buffer(offsets), pa.py_buffer(characters)
        numbers = lines[: count + 1] + np.int64(first_line)
        return cls(
            pa.StringArray.from_buffers(int(starts[count]), *buffers),
            starts[:count],
            np.diff(starts[: count + 1]),
            numbers[:count],
            kinds[:count],
            used,
            int(numbers[count]),
        )

    def cells(self, record: int) -> list[str]:
        return list(self.fields.slice(self.starts[record], self.widths[record]).to_pylist())

    def show(self, record: int, dialect: Dialect) -> str:
        return show(dialect.separator.join(self.cells(record)))


class TextStream:
    """A file's text, as UTF-8."""

    def __init__(self, source: Bytes, encoding: str | None) -> None:
        self.name, self._source, self._encoding = source.name, source, encoding
        self._unpack = UNPACKERS.get(source.name.rpartition(".")[2].lower())
        self.is_seekable = not (self._unpack or encoding or source.sequential)

    def sample(self, size_bytes: int) -> tuple[bytes, float]:
        """Whole lines from its start, and about what share of the file they are: 1 only if all."""
        with self._open(0) as (stream, packed):
            text, share = stream.read(size_bytes), 1.0
            if len(text) == size_bytes:
                text = text[: max(text.rfind(b"\n"), text.rfind(b"\r")) + 1]
                share = min(packed.tell() / self._source.size, 0.999) * len(text) / size_bytes
        self._check(text, 1)
        return text, share

    def records(self, dialect: Dialect, position: int, line: int) -> Iterator[tuple[int, Records]]:
        """Each piece from this byte and line on, with its position."""
        with self._open(position) as (stream, _):
            rest, upcoming = b"", stream.read(TEXT_BYTES)
            while upcoming:
                text, upcoming = rest + upcoming, stream.read(TEXT_BYTES)
                records = Records.split(text, dialect, not upcoming, line)
                self._check(text[: records.size_bytes], line)
                yield position, records
                rest, line = text[records.size_bytes :], records.next_line
                position += records.size_bytes
                if len(rest) > MAX_RECORD_BYTES:
                    raise InputError(
                        f"{self.name}, line {line}: the line is over 8 MiB, the limit, or has a "
                        "quote that is never closed."
                    )

    def _check(self, text: bytes, first_line: int) -> None:
        try:
            text.decode()
        except UnicodeDecodeError as error:
            line = first_line + len((text[: error.start] + b".").splitlines()) - 1
            raise InputError(
                f"{self.name}, line {line}: this is not UTF-8 text. Save the file as CSV in "
                "UTF-8, or give its encoding in dataset.yaml, such as `encoding: cp1252` or, "
                "for Excel's Unicode Text, `encoding: utf-16`."
            ) from error

    @contextmanager
    def _open(self, position: int) -> Iterator[tuple[Any, Any]]:
        try:
            with self._source.open() as packed:
                packed.seek(position)
                stream = self._unpack(packed) if self._unpack else packed
                if self._encoding:
                    stream = pa.transcoding_input_stream(
                        pa.input_stream(stream, compression=None), self._encoding, "utf-8"
                    )
                yield stream, packed
        except UnicodeError as error:
            raise InputError(f"{self.name} is not {self._encoding} text: {error}.") from error
        except (EOFError, OSError, InflateError, lzma.LZMAError) as error:
            if getattr(error, "errno", None):  # The disk's, and not the decompressor's.
                raise
            raise DamagedFileError(self.name, f"is cut off or damaged ({error})") from error
