"""A table's files, one after another, as one sequence of rows."""

import math
import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from hopmill.errors import InputError
from hopmill.wording import show, some
from pipeline.sources.archives import Bytes, zip_members
from pipeline.sources.tables.description import TableSpec
from pipeline.sources.tables.files import Part
from pipeline.sources.tables.header import Clues
from pipeline.sources.tables.matrix import MatrixFile
from pipeline.sources.tables.names import plain
from pipeline.sources.tables.parquet import ParquetFile
from pipeline.sources.tables.rows import Rows, Run, Scan, TableFile
from pipeline.sources.tables.text import TextFile

MAX_SAMPLED_FILES = 4


@dataclass
class _Cursor:
    pieces: Iterator[Rows]
    piece: Rows | None = None  # What is left of the last one.


class FileTable:
    """Its columns are those of its first file, and then those that its folders' names give."""

    def __init__(self, parts: Sequence[Part], spec: TableSpec, clues: Clues) -> None:
        self.parts, self.spec, self._clues = parts, spec, clues
        self.keeps_empty_rows = False
        self._first: TableFile | None = None
        for index, part in enumerate(parts):
            if (file := self._open(part)).width:
                self._first, self._first_index = file, index
                break
        else:
            raise InputError(f"{parts[0].file.name} is empty.")
        self.name = file.name if len(parts) == 1 else f"{file.name} and the table's other files"
        self.has_header, self.details = file.names is not None, file.details
        self.is_array = isinstance(file, MatrixFile)
        self.separator = file.separator if isinstance(file, TextFile) else None
        self.stored_columns = file.width
        self._stored = file.names or [str(position) for position in range(file.width)]
        stored = set(map(plain, self._stored))
        self._constants = [key for key in part.constants if plain(key) not in stored]
        self.names = [*self._stored, *self._constants]
        self.reader_bytes = file.reader_bytes

        self._runs: list[tuple[int, Run]] = []
        self._starts = [0]
        self._cursors: dict[tuple[int, tuple[int, ...]], _Cursor] = {}
        self._lock = threading.Lock()

    @cached_property
    def sample(self) -> Rows | None:
        """The first piece, or None if there are no rows."""
        return next(self._pieces(self._first_index, None, range(len(self.names))), None)

    def estimate_rows(self) -> int:
        """From a few files, scaled by the sizes of all."""
        parts = self.parts[self._first_index :]
        sampled = sorted(parts, key=lambda part: -part.file.size)[:MAX_SAMPLED_FILES]
        rows = sum(self._open(part).estimate_rows() for part in sampled)
        sizes = [sum(part.file.size for part in group) for group in (parts, sampled)]
        return math.ceil(rows * sizes[0] / sizes[1])

    def scan(self, index: int) -> Scan:
        """Count the rows of one file, and check that it has the table's columns."""
        file = self._open(self.parts[index])
        self._layout(file, self.parts[index])
        self.parts[index].file.check()
        return file.scan()

    def set_runs(self, runs_by_file: Sequence[Sequence[Run]]) -> None:
        """What the scans found. Rows can be read by number from then on."""
        self._runs = [(at, run) for at, runs in enumerate(runs_by_file) for run in runs if run.rows]
        self._starts = list(accumulate((run.rows for _, run in self._runs), initial=0))

    @property
    def rows(self) -> int:
        return self._starts[-1]

    def stream(self, row: int) -> str:
        return f"{self.name} {self._run_of(row)}"

    def read(self, start: int, stop: int, columns: Sequence[int]) -> Iterator[Rows]:
        stop, wanted = min(stop, self.rows), tuple(columns)
        if start >= stop:
            return
        with self._lock:
            cursor, row = self._cursors.pop((start, wanted), None), start
        if cursor is None:
            run = self._run_of(start)
            cursor, row = _Cursor(self._pieces(*self._runs[run], wanted)), self._starts[run]
        while row < stop:
            piece = cursor.piece or next(cursor.pieces)
            if len(part := piece[max(start - row, 0) : stop - row]):
                yield part
            cursor.piece = piece[stop - row :]
            row += len(piece)
        # Only the next block of the same stream is sure to come for it.
        if self._run_of(stop) == self._run_of(start):
            with self._lock:
                self._cursors[stop, wanted] = cursor

    def place(self, row: int) -> str:
        return next(self.read(row, row + 1, [0])).place(0)

    def _run_of(self, row: int) -> int:
        return bisect_right(self._starts, row) - 1

    def _pieces(self, first: int, run: Run | None, columns: Sequence[int]) -> Iterator[Rows]:
        for part in self.parts[first:]:
            layout = self._layout(file := self._open(part), part)
            positions = [where for index in columns if isinstance(where := layout[index], int)]
            for piece in file.pieces(run, positions or [0]):
                yield replace(piece, layout=layout)
            run = None

    def _open(self, part: Part) -> TableFile:
        is_first = self._first is not None and part is self.parts[self._first_index]
        file = self._first if self._first and is_first else self._open_anew(_unzipped(part.file))
        file.keeps_empty_rows = self.keeps_empty_rows
        return file

    def _open_anew(self, source: Bytes) -> TableFile:
        start, name, first = source.read(0, 6), source.name.lower(), self._first
        if start.startswith(b"PAR1") or name.endswith(".parquet"):
            return ParquetFile(source)
        if start == b"\x93NUMPY" or name.endswith(".npy"):
            return MatrixFile(source, self._clues.holds_edges)
        if first is None or isinstance(first, TextFile):
            return TextFile(source, self.spec, self._clues, first)
        raise InputError(f"{source.name} is not of the same format as {first.name}.")

    def _layout(self, file: TableFile, part: Part) -> list[int | str | None]:
        assert self._first is not None
        if absent := [key for key in self._constants if key not in part.constants]:
            raise InputError(f"{file.name} is in no folder {absent[0]}=..., as other files are.")
        constants = [part.constants[key] for key in self._constants]
        if file.names is None or file.names == self._stored:
            if file.width not in (0, len(self._stored)):
                raise InputError(
                    f"{file.name} has {file.width} columns, and {self._first.name} "
                    f"{len(self._stored)}."
                )
            return [*range(len(self._stored)), *constants]
        positions = {plain(name): position for position, name in enumerate(file.names)}
        expected = list(map(plain, self._stored))
        if sorted(positions) != sorted(expected) or len(positions) != file.width:
            odd = sorted(set(file.names) ^ set(self._stored))
            raise InputError(
                f"{file.name} and {self._first.name} differ in their columns: "
                f"{some(list(map(show, odd)))}."
            )
        return [*map(positions.get, expected), *constants]


def _unzipped(file: Bytes) -> Bytes:
    if not file.name.lower().endswith(".zip"):
        return file
    members = [each for name, each in zip_members(file).items() if not name.startswith("__MACOSX")]
    if len(members) != 1:
        raise InputError(f"{file.name} must hold one file, and holds {len(members)}. Unpack it.")
    return members[0]
