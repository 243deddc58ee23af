"""A file of delimited text. Each of its lines is a row, is counted as skipped, or is an error."""

import bz2
import io
import lzma
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from zlib_ng import gzip_ng

from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.sources.archives import Bytes, DamagedFileError, InflateError
from pipeline.sources.base import RowError
from pipeline.sources.tables.cells import Text, matches
from pipeline.sources.tables.description import TableSpec
from pipeline.sources.tables.names import plain
from pipeline.sources.tables.pieces import Piece, Scan, Segment, TableFile
from pipeline.sources.tables.records import (
    DATA,
    EMPTY,
    MARKED,
    Dialect,
    Line,
    Records,
    TextPiece,
    commonest_width,
)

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

TEXT_BYTES = 3 << 20
# Each column of a piece has a fixed cost, so a very wide table's pieces may be this much larger.
TEXT_BYTES_PER_COLUMN = 256
PIECES_PER_SEGMENT = 4
COUNTED_BYTES = 1 << 22  # An estimate counts the rows in so much text.
MAX_TITLE_LINES = 20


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


class TextFile(TableFile):
    def __init__(self, source: Bytes, spec: TableSpec, first: "TextFile | None") -> None:
        """`first` is the table's first file. A later one has its columns, but may lack a header."""
        self.name, self._spec = source.name, spec
        self._stream = TextStream(source, spec.encoding)
        self._dialect = dialect = Dialect(
            spec.separator or ",", spec.quotes or "doubled", spec.comments is not False
        )
        text, is_whole = self._stream.sample()
        sample = Records.split(text, dialect, is_whole)
        top = sample.content(spec.skip_lines)[:MAX_TITLE_LINES]
        self.top = list(map(sample.line, top))
        self.width: int = first.width if first else commonest_width(self.top)

        self.names, self.header_line = None, 0
        if first is None and spec.header and top:
            records_up_to_it = int(np.count_nonzero(sample.lines <= (spec.header_line or 1)))
            self._take_header(sample.header(records_up_to_it - 1, self.width))
        elif first and first.names:
            expected = sorted(filter(None, map(plain, first.names)))
            just_above = [top[0] - 1] if top and top[0] else []  # A header may be a comment.
            for at in just_above + top:
                if sorted(filter(None, map(plain, sample.header(at).cells))) == expected:
                    self._take_header(sample.header(at, self.width))
                    break
        self._piece_bytes = max(TEXT_BYTES, TEXT_BYTES_PER_COLUMN * (self.width - 1000))

    def estimate_rows(self) -> float:
        rows = 0
        for position, records in self._stream.records(self._dialect, COUNTED_BYTES // 8):
            if position >= COUNTED_BYTES:
                return rows / self._stream.share_of_lines(position)
            rows += len(self._rows(records, Counter()))
        return rows

    def reader_bytes(self, positions: Sequence[int]) -> int:
        """The worst case is one-digit fields: each has an offset, and parsing copies them."""
        return 24 * self._piece_bytes + 2000 * self.width

    def pieces(
        self, segment: Segment, positions: Sequence[int], is_sample: bool = False
    ) -> Iterator[Piece]:
        for _, records in self._stream.records(self._dialect, self._piece_bytes, *segment[:2]):
            if len(rows := self._rows(records, Counter())):
                yield rows

    def scan(self) -> Scan:
        scan = Scan()
        pieces = self._stream.records(self._dialect, self._piece_bytes)
        for index, (position, records) in enumerate(pieces):
            if not index or (self._stream.is_seekable and not index % PIECES_PER_SEGMENT):
                scan.segments.append(Segment(position, int(records.lines[0]), 0))
            rows = scan.segments[-1].rows + len(self._rows(records, scan.skipped))
            scan.segments[-1] = scan.segments[-1]._replace(rows=rows)
        return scan

    def _take_header(self, header: Line) -> None:
        self._header, self.header_line = header.cells, header.number
        self.names = [""] * bool(self._spec.row_names) + header.cells
        self.width = len(self.names)

    def _rows(self, records: Records, skipped: Counter[str]) -> TextPiece:
        kinds, lines = records.kinds, records.lines
        last_title = max(self.header_line, self._spec.skip_lines)
        if malformed := [line for line in records.malformed if line > last_title]:
            raise RowError(
                f"{self.name}, line {malformed[0]}: a quote is not closed, or text follows it",
                "Mend the line. Or, in dataset.yaml, say `quotes: none` if quotes are plain "
                "characters here, or `quotes: backslash` if they are escaped as Spark does.",
            )
        is_body = lines > last_title
        is_row = is_body & (kinds == DATA)
        if not is_row.all():
            is_unclear = is_body & (kinds == MARKED) & (self._spec.comments is not True)
            for at in np.flatnonzero(is_unclear).tolist():
                if len(cells := records.line(at).cells) == self.width:
                    raise RowError(
                        f"{self.name}, line {lines[at]}: "
                        f"{show(self._dialect.separator.join(cells))} could be a comment, or a row",
                        "Say `comments: true` or `comments: false` in dataset.yaml.",
                    )
            is_row |= is_body & (kinds == EMPTY) & self.keeps_empty_rows
            left = kinds[~is_row & (lines != self.header_line)]
            for kind, count in Counter(left.tolist()).items():
                skipped[("title", "blank", "blank", "comment", "comment")[kind]] += count
        if repeats := [at for at in self._repeated_headers(records) if is_row[at]]:
            is_row[repeats] = False
            skipped["repeated header"] += len(repeats)
        texts = records.texts
        if not is_row.all():
            lines, texts = lines[is_row], texts.filter(is_row)
        return TextPiece(self.name, lines, texts, self._dialect, self.width)

    def _repeated_headers(self, records: Records) -> list[int]:
        """The records that repeat the header, as happens where files were joined end to end."""
        # With one column, or names that are numbers, a row could be the same as the header.
        if not self.names or self.width < 2 or "".join(self.names).isdigit():
            return []
        first = self._header[0]
        is_suspect = (records.first_bytes == ord(" ")) | (records.first_bytes == ord('"'))
        if (records.first_bytes == (first + self._dialect.separator).encode()[0]).any():
            is_suspect |= np.asarray(pc.starts_with(records.texts, first))
        suspects = np.flatnonzero(is_suspect)
        escaped = "".join(rf"\x{byte:02x}" for byte in first.encode())
        start = rf' *"?{escaped}"? *[{self._dialect.between}]'
        same = suspects[matches(records.texts.take(suspects), start)] if len(suspects) else suspects
        return [at for at in same.tolist() if records.line(at).cells == self._header]
