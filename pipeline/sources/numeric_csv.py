"""Comma-separated numbers with no header, as in OGB's layouts: a table whose schema is fixed."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.errors import InputError
from pipeline.sources.archives import Bytes
from pipeline.sources.base import RowError, Table
from pipeline.sources.tables.description import PartFile, TableSpec

SPEC = TableSpec(separator=",", quotes="doubled", header=False, comments=False)
FORM = "This layout has only numbers, separated by commas, and no header."


class CsvTable(Table):
    """Values are float64, which holds every node number exactly. An empty field is NaN."""

    def __init__(self, source: Bytes, columns: int | None = None) -> None:
        """Without `columns`, the first lines say how many there are."""
        # Only text input pays for Arrow, in time and in memory.
        from pipeline.sources.tables.numbers import NumberColumn, NumberReader
        from pipeline.sources.tables.pieces import Segment
        from pipeline.sources.tables.table import FileTable

        self.name, self._table = source.name, FileTable([PartFile("", source, {})], SPEC)
        self.columns = columns or self._table.first.width
        if not self.columns:
            raise InputError(f"{self.name} is empty.")
        self._table.keeps_empty_rows = True
        # The layout states the number of rows, so the file is not scanned to count them.
        self._table.set_segments([[Segment(0, 1, sys.maxsize)]])
        if self._table.first.width not in (0, self.columns):
            raise InputError(f"{self.place(0)}: {self.columns} fields are expected. {FORM}")
        numbers = [NumberColumn(index, str(index)) for index in range(self._table.first.width)]
        self._reader = NumberReader(numbers)

    def read_bytes(self, rows: int) -> int:
        return 8 * self.columns * rows + self._table.reader_bytes([])

    def read(self, start: int, stop: int) -> NDArray[Any]:
        out, filled = np.empty((stop - start, self.columns)), 0
        try:
            for piece in self._table.read(start, stop, self._reader.indices):
                self._reader.read_piece(piece, out[filled : filled + len(piece)])
                filled += len(piece)
        except RowError as error:  # Its advice is about dataset.yaml, which has no say here.
            raise InputError(f"{error.problem}. {FORM}") from error
        return out[:filled]

    def count_rows(self) -> int:
        return sum(segment.rows for segment in self._table.first.scan().segments)

    def stream(self, row: int) -> str:
        return self.name

    def place(self, row: int) -> str:
        return self._table.place(row)
