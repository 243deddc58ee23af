"""A table's files, one after another, as one sequence of rows."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

from hopmill.errors import InputError
from hopmill.layout import is_url
from hopmill.wording import show, some
from pipeline.engine.budget import KEPT_BYTES
from pipeline.engine.shared import Shared
from pipeline.sources.archives import Bytes, zip_members
from pipeline.sources.tables.description import PartFile, TableSpec
from pipeline.sources.tables.matrix import MatrixFile
from pipeline.sources.tables.names import plain
from pipeline.sources.tables.parquet import ParquetFile
from pipeline.sources.tables.pieces import FROM_THE_START, Piece, Segment, TableFile
from pipeline.sources.tables.text import TextFile

MAX_SAMPLED_FILES = 4

_Cursor = tuple[Piece | None, Iterator[Piece]]  # The unread end of a piece, and those after it.


def find_format(file: Bytes, may_be_sparse: bool) -> tuple[Bytes, type[TableFile]]:
    """The file, or for a zip the one file in it, and the class that reads it."""
    if file.name.lower().endswith(".zip"):
        members = [each for name, each in zip_members(file).items() if "__MACOSX" not in name]
        if len(members) != 1:
            raise InputError(f"{file.name} must hold one file, and has {len(members)}. Unpack it.")
        file = members[0]
    start, name = file.exactly().read(0, 6), file.name.lower()
    if start.startswith(b"PAR1") or name.endswith(".parquet"):
        return file, ParquetFile
    if may_be_sparse and name.endswith(".npz"):
        return file, MatrixFile
    return file, MatrixFile if start == b"\x93NUMPY" or name.endswith(".npy") else TextFile


def _open(part: PartFile, spec: TableSpec, holds_edges: bool, first: TableFile | None) -> TableFile:
    source, kind = find_format(part.file, may_be_sparse=not holds_edges)
    if kind is ParquetFile:
        return ParquetFile(source, first)
    if kind is MatrixFile:
        return MatrixFile(source, holds_edges)
    if first is None or isinstance(first, TextFile):
        return TextFile(source, spec, first)
    raise InputError(f"{source.name} is not of the same format as {first.name}.")


class FileTable:
    """Its columns are those of its first file, and then those that its folders' names give."""

    def __init__(
        self, parts: Sequence[PartFile], spec: TableSpec, holds_edges: bool = False
    ) -> None:
        """`spec` must give the dialect of any text."""
        self._spec, self._holds_edges, self.keeps_empty_rows = spec, holds_edges, False
        for at, part in enumerate(parts):  # Empty files may come first.
            self.parts, self._first = parts[at:], Shared(_open, part, spec, holds_edges, None)
            if (file := self.first).width:
                break
        self.name = file.name if len(parts) == 1 else f"{file.name} and the table's other files"
        self.has_header, self.is_array = file.names is not None, isinstance(file, MatrixFile)
        self._stored = file.names or [str(position) for position in range(file.width)]
        stored = set(map(plain, self._stored))
        self._constants = [key for key in self.parts[0].constants if plain(key) not in stored]
        self.names = [*self._stored, *self._constants]

        self._segments: list[tuple[int, Segment]] = []  # Each with the number of its file.
        self._starts = [0]  # Each segment's first row, and then the number of rows.
        # Where reads have stopped, by row and columns, for the reads that follow them.
        self._cursors = Shared(dict[tuple[int, tuple[int, ...]], _Cursor])

    @property
    def first(self) -> TableFile:
        return self._first.get()

    def file(self, index: int) -> TableFile:
        first = self.first
        file = _open(self.parts[index], self._spec, self._holds_edges, first) if index else first
        file.keeps_empty_rows = self.keeps_empty_rows
        return file

    @cached_property
    def estimated_rows(self) -> int:
        """From a few files, scaled by the sizes of all."""
        sizes = [part.file.size for part in self.parts]
        sampled = sorted(range(len(sizes)), key=sizes.__getitem__)[-MAX_SAMPLED_FILES:]
        rows = sum(self.file(index).estimate_rows() for index in sampled)
        return math.ceil(rows * sum(sizes) / sum(sizes[index] for index in sampled))

    def reader_bytes(self, columns: Sequence[int]) -> int:
        stored = [index for index in columns if index < len(self._stored)]
        return self.first.reader_bytes(stored) + KEPT_BYTES

    def set_segments(self, segments_by_file: Sequence[Sequence[Segment]]) -> None:
        """Give it what the files' scans found. Only then can rows be read by their numbers."""
        files = enumerate(segments_by_file)
        self._segments = [(at, each) for at, segments in files for each in segments if each.rows]
        self._starts = list(accumulate((segment.rows for _, segment in self._segments), initial=0))

    @property
    def rows(self) -> int:
        return self._starts[-1]

    def stream(self, row: int) -> str:
        """A segment is one stream. At a URL a whole file is, so that no bytes are fetched twice."""
        at = self._segment_of(row)
        name = self.parts[self._segments[at][0]].file.name if at < len(self._segments) else ""
        return name if is_url(name) else f"{self.name} {at}"

    def read(self, start: int, stop: int, columns: Sequence[int]) -> Iterator[Piece]:
        stop, wanted = min(stop, self.rows), tuple(columns)
        if start >= stop:
            return
        cursor, row = self._cursors.get().pop((start, wanted), None), start
        if cursor is None:
            at = self._segment_of(start)
            cursor, row = (None, self.pieces(wanted, *self._segments[at])), self._starts[at]
        rest, pieces = cursor
        while row < stop and (piece := rest or next(pieces, None)):
            if len(in_range := piece[max(start - row, 0) : stop - row]):
                yield in_range
            rest = piece[stop - row :] if stop - row < len(piece) else None
            row += len(piece)
        # Keep the cursor only if the next block is in the same stream, and so is sure to use it.
        if row >= stop and stop < self.rows and self.stream(stop) == self.stream(start):
            self._cursors.get()[stop, wanted] = rest, pieces

    def place(self, row: int) -> str:
        segment = self._segment_of(row)
        row -= self._starts[segment]
        for piece in self.pieces([], *self._segments[segment]):
            if row < len(piece):
                break
            row -= len(piece)
        return piece.place(row)

    def pieces(
        self,
        columns: Sequence[int],
        first_file: int = 0,
        segment: Segment = FROM_THE_START,
        is_sample: bool = False,
    ) -> Iterator[Piece]:
        """From a segment of one file to the table's end. A sample's pieces may be smaller."""
        for index in range(first_file, len(self.parts)):
            layout = self.layout(file := self.file(index), self.parts[index])
            positions = [where for column in columns if isinstance(where := layout[column], int)]
            for piece in file.pieces(segment, positions, is_sample):
                yield replace(piece, layout=layout)
            segment = FROM_THE_START

    def layout(self, file: TableFile, part: PartFile) -> list[int | str | None]:
        """The file's `Piece.layout`. Raises if its columns are not the table's."""
        if absent := [key for key in self._constants if key not in part.constants]:
            raise InputError(f"{file.name} is in no folder {absent[0]}=..., as other files are.")
        constants = [part.constants[key] for key in self._constants]
        if file.names is None or file.names == self._stored:
            if file.width != self.first.width:
                raise InputError(
                    f"{file.name} has {file.width} columns, and {self.first.name} "
                    f"{self.first.width}."
                )
            return [*range(file.width), *constants]
        positions = {plain(name): position for position, name in enumerate(file.names)}
        expected = list(map(plain, self._stored))
        if sorted(positions) != sorted(expected) or len(positions) != file.width:
            odd = some(list(map(show, sorted(set(file.names) ^ set(self._stored)))))
            raise InputError(f"{file.name} and {self.first.name} differ in their columns: {odd}.")
        return [*map(positions.get, expected), *constants]

    def _segment_of(self, row: int) -> int:
        return bisect_right(self._starts, row) - 1
