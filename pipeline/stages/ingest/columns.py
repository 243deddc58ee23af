"""Columns of a user's tables as matrices of numbers, in the tables' own order of rows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.kernels.ids import ABSENT
from pipeline.sources.base import Table
from pipeline.sources.tables.names import MASKS, plain
from pipeline.sources.tables.numbers import NumberColumn, NumberReader
from pipeline.sources.tables.roles import Columns
from pipeline.stages.ingest.nodes import Nodes, endpoints
from pipeline.stages.ingest.stored_text import StoredText
from pipeline.stages.ingest.writing import DROP_ADVICE
from trainer.bundle import Split


class ColumnTable(Table):
    def __init__(self, source: Columns, columns: int) -> None:
        self._table, self.name, self.columns = source.table, source.table.name, columns

    def read_bytes(self, rows: int) -> int:
        return self._table.reader_bytes + 8 * rows * self.columns

    def stream(self, row: int) -> str | None:
        return self._table.stream(row)

    def place(self, row: int) -> str:
        return self._table.place(row)

    def _room(self, start: int, stop: int, dtype: Any) -> NDArray[Any]:
        return np.empty((max(min(stop, self._table.rows) - start, 0), self.columns), dtype)


class Endpoints(ColumnTable):
    """Node numbers or, where such edges may be dropped, ABSENT."""

    def __init__(self, edges: Columns, nodes: Nodes, may_drop: bool) -> None:
        super().__init__(edges, 2)
        self._edges, self._nodes, self._may_drop = edges, nodes, may_drop

    def read(self, start: int, stop: int) -> NDArray[np.int64]:
        out, filled = self._room(start, stop, np.int64), 0
        for rows in self._table.read(start, stop, self._edges.ends):
            nodes = self._nodes.find(ids := endpoints(self._edges, rows))
            if not self._may_drop and nodes[cell := int(nodes.argmin())] == ABSENT:
                id_, end = ids[cell].as_py(), ("source", "target")[cell % 2]
                problem = (
                    f"{show(id_)} is not a node in {self._nodes.origin}" if id_ else "is empty"
                )
                raise InputError(f"{rows.place(cell // 2)}: the {end} {problem}. {DROP_ADVICE}")
            out[filled : filled + len(rows)] = nodes.reshape(-1, 2)
            filled += len(rows)
        return out


class Numbers(ColumnTable):
    def __init__(self, source: Columns, columns: Sequence[NumberColumn]) -> None:
        table = source.table
        self._reader = NumberReader(columns, table.sample, table.spec.decimal, table.separator)
        self.has_decimal_commas = self._reader.has_decimal_commas
        self._indices, self.names = [column.index for column in columns], self._reader.names
        super().__init__(source, len(self.names))

    @classmethod
    def of(cls, source: Columns, indices: Sequence[int]) -> "Numbers":
        return cls(source, [NumberColumn(index, source.table.names[index]) for index in indices])

    def read(self, start: int, stop: int) -> NDArray[np.float64]:
        out, filled = self._room(start, stop, np.float64), 0
        for rows in self._table.read(start, stop, self._indices):
            self._reader.read(rows, out[filled : filled + len(rows)])
            filled += len(rows)
        return out


class SplitMasks(ColumnTable):
    def __init__(self, source: Columns) -> None:
        super().__init__(source, 1)
        self._masks = Numbers.of(source, source.split)
        self._codes = np.array([Split[MASKS[plain(name)].upper()] for name in self._masks.names])

    def read_bytes(self, rows: int) -> int:
        return 2 * self._masks.read_bytes(rows)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        masks = np.nan_to_num(self._masks.read(start, stop))
        if (wrong := ~np.isin(masks, (0, 1)).all(axis=1) | (masks.sum(axis=1) > 1)).any():
            raise InputError(
                f"{self.place(start + int(wrong.argmax()))}: each split's mask must be true or "
                "false, and at most one may be true."
            )
        codes: NDArray[Any] = masks @ self._codes[:, None]
        return codes


# From cells, and a function that gives the place of one, to their rows of numbers.
Decoder = Callable[[pa.Array, Callable[[int], str]], NDArray[Any]]


class Decoded(ColumnTable):
    """A column of names that has been stored, as the numbers that they stand for."""

    def __init__(
        self, source: Columns, text: StoredText, columns: int, decode: Decoder, text_bytes: int
    ) -> None:
        super().__init__(source, columns)
        self._text, self._decode, self._text_bytes = text, decode, text_bytes

    def read_bytes(self, rows: int) -> int:
        return self._text_bytes + 8 * rows * self.columns

    def stream(self, row: int) -> None:
        return None

    def read(self, start: int, stop: int) -> NDArray[np.int32]:
        out = self._room(start, stop, np.int32)
        for first, cells in self._text.read_rows(start, stop):
            values = self._decode(cells, partial(self._place_from, first))
            out[first - start :][: len(cells)] = values.reshape(len(cells), -1)
        return out

    def _place_from(self, first: int, row: int) -> str:
        return self.place(first + row)
