"""A table's files, one after another, as one sequence of rows."""

import math
import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from hopmill.errors import InputError
from hopmill.layout import is_url
from hopmill.wording import show, some
from pipeline.engine.budget import KEPT_BYTES
from pipeline.sources.archives import Bytes, zip_members
from pipeline.sources.tables.description import TableSpec
from pipeline.sources.tables.files import Part
from pipeline.sources.tables.matrix import MatrixFile
from pipeline.sources.tables.names import plain
from pipeline.sources.tables.parquet import ParquetFile
from pipeline.sources.tables.rows import FROM_THE_START, Rows, Run, TableFile
from pipeline.sources.tables.text import TextFile

MAX_SAMPLED_FILES = 4


@dataclass
class _Cursor:
    pieces: Iterator[Rows]
    piece: Rows | None = None  # What is left of the last one.


def opened(file: Bytes) -> tuple[Bytes, type[TableFile]]:
    """The file, or the one in its zip, and its format."""
    if file.name.lower().endswith(".zip"):
        members = [each for name, each in zip_members(file).items() if "__MACOSX" not in name]
        if len(members) != 1:
            raise InputError(f"{file.name} must hold one file, and has {len(members)}. Unpack it.")
        file = members[0]
    start, name = file.exactly().read(0, 6), file.name.lower()
    if start.startswith(b"PAR1") or name.endswith(".parquet"):
        return file, ParquetFile
    return file, MatrixFile if start == b"\x93NUMPY" or name.endswith(".npy") else TextFile


class FileTable:
    """Its columns are those of its first file, and then those that its folders' names give."""

    def __init__(self, parts: Sequence[Part], spec: TableSpec, holds_edges: bool = False) -> None:
        """`spec` must give the dialect of any text."""
        self._spec, self._holds_edges, self.keeps_empty_rows = spec, holds_edges, False
        self.parts = parts
        while not (file := self._open(self.parts[0], None)).width and len(self.parts) > 1:
            self.parts = self.parts[1:]  # Empty files may come first.
        self.first: TableFile = file
        self.name = file.name if len(parts) == 1 else f"{file.name} and the table's other files"
        self.has_header, self.is_array = file.names is not None, isinstance(file, MatrixFile)
        self._stored = file.names or [str(position) for position in range(file.width)]
        stored = set(map(plain, self._stored))
        self._constants = [key for key in self.parts[0].constants if plain(key) not in stored]
        self.names = [*self._stored, *self._constants]

        self._runs: list[tuple[int, Run]] = []
        self._starts = [0]
        self._cursors: dict[tuple[int, tuple[int, ...]], _Cursor] = {}
        self._lock = threading.Lock()

    def file(self, index: int) -> TableFile:
        file = self._open(self.parts[index], self.first) if index else self.first
        file.keeps_empty_rows = self.keeps_empty_rows
        return file

    def estimate_rows(self) -> int:
        """From a few files, scaled by the sizes of all."""
        sizes = [part.file.size for part in self.parts]
        sampled = sorted(range(len(sizes)), key=sizes.__getitem__)[-MAX_SAMPLED_FILES:]
        rows = sum(self.file(index).estimate_rows() for index in sampled)
        return math.ceil(rows * sum(sizes) / sum(sizes[index] for index in sampled))

    def reader_bytes(self, columns: Sequence[int]) -> int:
        stored = [index for index in columns if index < self.first.width]
        return self.first.reader_bytes(stored) + KEPT_BYTES

    def set_runs(self, runs_by_file: Sequence[Sequence[Run]]) -> None:
        """What the files' scans found. Rows can be read by number from then on."""
        self._runs = [(at, run) for at, runs in enumerate(runs_by_file) for run in runs if run.rows]
        self._starts = list(accumulate((run.rows for _, run in self._runs), initial=0))

    @property
    def rows(self) -> int:
        return self._starts[-1]

    def stream(self, row: int) -> str:
        """To start in the middle of a run is to read its start twice, which at a URL is dear."""
        run = self._run_of(row)
        if run < len(self._runs) and is_url(self.parts[self._runs[run][0]].file.name):
            return self.parts[self._runs[run][0]].file.name
        return f"{self.name} {run}"

    def read(self, start: int, stop: int, columns: Sequence[int]) -> Iterator[Rows]:
        stop, wanted = min(stop, self.rows), tuple(columns)
        if start >= stop:
            return
        with self._lock:
            cursor, row = self._cursors.pop((start, wanted), None), start
        if cursor is None:
            run = self._run_of(start)
            cursor, row = _Cursor(self.pieces(wanted, *self._runs[run])), self._starts[run]
        while row < stop and (piece := cursor.piece or next(cursor.pieces, None)):
            if len(part := piece[max(start - row, 0) : stop - row]):
                yield part
            cursor.piece = piece[stop - row :] if stop - row < len(piece) else None
            row += len(piece)
        # Only the next block of the same stream is sure to come for it.
        if row >= stop and stop < self.rows and self.stream(stop) == self.stream(start):
            with self._lock:
                self._cursors[stop, wanted] = cursor

    def place(self, row: int) -> str:
        run = self._run_of(row)
        row -= self._starts[run]
        for piece in self.pieces([], *self._runs[run]):
            if row < len(piece):
                break
            row -= len(piece)
        return piece.place(row)

    def pieces(
        self,
        columns: Sequence[int],
        first_file: int = 0,
        run: Run = FROM_THE_START,
        is_sample: bool = False,
    ) -> Iterator[Rows]:
        """From a run of one file to the table's end. A sample's may be smaller."""
        for index in range(first_file, len(self.parts)):
            layout = self.layout(file := self.file(index), self.parts[index])
            positions = [where for column in columns if isinstance(where := layout[column], int)]
            for piece in file.pieces(run, positions, is_sample):
                yield replace(piece, layout=layout)
            run = FROM_THE_START

    def layout(self, file: TableFile, part: Part) -> list[int | str | None]:
        """Where the file has each of the table's columns. Raises if it has others."""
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

    def _run_of(self, row: int) -> int:
        return bisect_right(self._starts, row) - 1

    def _open(self, part: Part, first: TableFile | None) -> TableFile:
        source, kind = opened(part.file)
        if kind is not TextFile:
            return (
                ParquetFile(source, first)
                if kind is ParquetFile
                else MatrixFile(source, self._holds_edges)
            )
        if first is None or isinstance(first, TextFile):
            return TextFile(source, self._spec, first)
        raise InputError(f"{source.name} is not of the same format as {first.name}.")
