"""Comma-separated numbers with no header, plain or gzipped, as a table.

Arrow parses the text. It cannot say on which line it failed, so after a failure the file is read
again, line by line, to find the place.
"""

import codecs
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng import gzip_ng

from hopmill.errors import InputError
from pipeline.sources.archives import Bytes, DamagedFileError, InflateError
from pipeline.sources.base import Table

TEXT_BYTES = 1 << 21
MAX_LINE_BYTES = 1 << 23
# Text of one-digit fields, Arrow's index of them, its columns and our rows; and Arrow itself.
PARSER_BYTES = 16 * TEXT_BYTES + 30_000_000
PARSER_BYTES_PER_COLUMN = 10_000


class CsvTable(Table):
    """Values are float64, which holds every node number exactly. An empty field is NaN."""

    def __init__(self, source: Bytes, columns: int | None = None) -> None:
        """Without `columns`, the first line says how many there are."""
        self.name, self._source = source.name, source
        if columns is None:
            first = next(self._lines(), None)
            if first is None:
                raise InputError(f"{self.name} is empty.")
            columns = first[1].count(b",") + 1
        self.columns = columns
        self._rewind()

    def read_bytes(self, rows: int) -> int:
        return self.columns * (rows * 8 + PARSER_BYTES_PER_COLUMN) + PARSER_BYTES

    def read(self, start: int, stop: int) -> NDArray[Any]:
        if start < self._first_row:
            self._rewind()
        out = np.empty((stop - start, self.columns))
        row = start
        while row < stop:
            available = self._parsed[row - self._first_row : stop - self._first_row]
            out[row - start : row - start + len(available)] = available
            row += len(available)
            if row < stop and not self._parse_more():
                self._rewind()  # Lets go of the stream and its buffers.
                break
        return out[: row - start]

    def count_rows(self) -> int:
        while self._parse_more():
            pass
        rows = self._first_row + len(self._parsed)
        self._rewind()
        return rows

    def stream(self, row: int) -> str:
        return self.name

    def place(self, row: int) -> str:
        line_number, _ = next(islice(self._lines(), row, None))
        return f"{self.name}, line {line_number}"

    def _rewind(self) -> None:
        self._stream = self._texts()
        self._first_row = 0
        self._parsed: NDArray[np.float64] = np.empty((0, self.columns))

    def _parse_more(self) -> bool:
        text = next(self._stream, None)
        if text is None:
            return False
        self._first_row += len(self._parsed)
        parsed = _parse(text, self.columns)
        if parsed is None:  # Arrow skips only the blank lines that are quite empty.
            lines = (line for line in text.splitlines() if line.strip())
            parsed = _parse(b"\n".join(lines), self.columns)
        if parsed is None:
            raise InputError(self._find_bad_line())
        self._parsed = parsed
        return True

    def _find_bad_line(self) -> str:
        """Bisect the lines that were being parsed, so that Arrow stays the one judge."""
        lines, size = [], 0
        for numbered in islice(self._lines(), self._first_row, None):
            lines.append(numbered)
            if (size := size + len(numbered[1])) > TEXT_BYTES + MAX_LINE_BYTES:
                break
        while len(lines) > 1:
            first_half = lines[: len(lines) // 2]
            is_good = _parse(b"\n".join(line for _, line in first_half), self.columns) is not None
            lines = lines[len(first_half) :] if is_good else first_half
        line_number, line = lines[0]
        fields = line.split(b",")
        if len(fields) != self.columns:
            problem = f"{_show(line)} has {len(fields)} fields, where {self.columns} are expected"
        else:
            word = next((field for field in fields if _parse(field, 1) is None), line)
            problem = f"{_show(word)} is not a number"
        return (
            f"{self.name}, line {line_number}: {problem}. "
            "This layout has only numbers, separated by commas, and no header."
        )

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        """The lines that are not blank, each with its number."""
        lines = (line for text in self._texts() for line in text.splitlines())
        return ((number, line) for number, line in enumerate(lines, start=1) if line.strip())

    def _texts(self) -> Iterator[bytes]:
        """The text in pieces that end where a line ends."""
        is_gzip = self.name.endswith(".gz")
        rest, size = b"", 0
        try:
            with gzip_ng.open(self._source.open()) if is_gzip else self._source.open() as file:
                while more := file.read(TEXT_BYTES):
                    text = rest + (more if size else more.removeprefix(codecs.BOM_UTF8))
                    size += len(more)
                    # A last \r may be half of a \r\n, so it waits for the next piece.
                    end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
                    rest = text[end:]
                    if len(rest) > MAX_LINE_BYTES:
                        raise InputError(f"{self.name} has a line of over 8 MiB, the limit.")
                    yield text[:end]
        except (EOFError, gzip_ng.BadGzipFile, InflateError) as error:
            problem = "cut off" if isinstance(error, EOFError) else f"not sound gzip ({error})"
            raise DamagedFileError(
                self.name, f"is {problem}: only its first {size:,} bytes of text could be read"
            ) from error
        yield rest


def _parse(text: bytes, columns: int) -> NDArray[np.float64] | None:
    """The rows of the text, or None if any line is wrong."""
    import pyarrow as pa  # Only text input pays for this import, in time and in memory.
    from pyarrow import csv

    if not text.strip():
        return np.empty((0, columns))
    names = [str(column) for column in range(columns)]
    pool = pa.system_memory_pool()  # Arrow's own pool keeps what it frees.
    try:
        table = csv.read_csv(
            pa.BufferReader(text),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(text) + 1),
            convert_options=csv.ConvertOptions(column_types=dict.fromkeys(names, pa.float64())),
            memory_pool=pool,
        )
    except pa.ArrowInvalid:
        return None
    batches = (batch.to_tensor(null_to_nan=True, memory_pool=pool) for batch in table.to_batches())
    return np.concatenate([tensor.to_numpy() for tensor in batches])


def _show(text: bytes) -> str:
    return repr(text[:40].decode(errors="replace") + ("..." if len(text) > 40 else ""))
