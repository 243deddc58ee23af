"""A .npy file, or a sparse matrix, as one of a user's tables."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.sources.archives import Bytes
from pipeline.sources.npy import NpyTable
from pipeline.sources.sparse import open_array
from pipeline.sources.tables.pieces import Piece, Scan, Segment, TableFile

PIECE_VALUES = 1 << 19
PIECES_PER_SEGMENT = 4


class MatrixPiece(Piece):
    def _columns(self, positions: list[int]) -> list[pa.Array]:
        native = self.content.dtype.newbyteorder("=")
        return [pa.array(self.content[:, at].astype(native), from_pandas=True) for at in positions]

    def _matrix(self, positions: list[int]) -> NDArray[Any]:
        return np.take(self.content, positions, axis=1)

    def place(self, row: int) -> str:
        return f"{self.file}, row {self.places[row] - 1} (counting from 0)"


class MatrixFile(TableFile):
    names = None

    def __init__(self, source: Bytes, holds_edges: bool) -> None:
        self.name, self._table = source.name, open_array(source)
        if holds_edges and self._table.rows == 2 and self._table.columns != 2:
            self._table = NpyTable(source, transposed=True)
        self.width = self._table.columns
        self._piece_rows = max(PIECE_VALUES // max(self.width, 1), 1)

    def pieces(
        self, segment: Segment, positions: Sequence[int], is_sample: bool = False
    ) -> Iterator[Piece]:
        for start in range(segment.start, self._table.rows, self._piece_rows):
            values = self._table.read(start, start + self._piece_rows)
            yield MatrixPiece(self.name, np.arange(start + 1, start + 1 + len(values)), values)

    def reader_bytes(self, positions: Sequence[int]) -> int:
        return 3 * self._table.read_bytes(self._piece_rows)

    def scan(self) -> Scan:
        rows = self._table.rows
        size = max(rows, 1) if self._table.stream(0) else PIECES_PER_SEGMENT * self._piece_rows
        return Scan([Segment(at, at + 1, min(size, rows - at)) for at in range(0, rows, size)])
