"""Columns of a user's tables as matrices of numbers, in the tables' own order of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hopmill.bundle import Split
from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.kernels.ids import ABSENT
from pipeline.sources.base import Table
from pipeline.sources.tables.cells import Place
from pipeline.sources.tables.names import MASKS, role_name
from pipeline.sources.tables.numbers import NumberReader
from pipeline.sources.tables.schema import Columns
from pipeline.sources.tables.table import FileTable
from pipeline.stages.geometry import index_dtype_for
from pipeline.stages.ingest.nodes import Nodes, endpoints
from pipeline.stages.ingest.signs import unknown_endpoint_advice
from pipeline.stages.ingest.stored_text import StoredText


@dataclass
class ColumnTable(Table):
    table: FileTable
    indices: Sequence[int]  # The columns that it reads from the files.
    columns: int
    fill: Callable[[int, NDArray[Any]], object]  # Writes the rows from this one on.
    dtype: str = "float64"
    names: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.name = self.table.name

    def read(self, start: int, stop: int) -> NDArray[Any]:
        out = np.empty((max(min(stop, self.table.rows) - start, 0), self.columns), self.dtype)
        self.fill(start, out)
        return out

    def read_bytes(self, rows: int) -> int:
        return self.table.reader_bytes(self.indices) + 8 * rows * self.columns

    def stream(self, row: int) -> str | None:
        return self.table.stream(row) if self.indices else None

    def place(self, row: int) -> str:
        return self.table.place(row)


def endpoint_nodes(edges: Columns, nodes: Nodes, may_drop: bool) -> ColumnTable:
    """Node numbers or, where such edges may be dropped, ABSENT."""

    def fill(start: int, out: NDArray[Any]) -> None:
        for rows in edges.table.read(start, start + len(out), edges.ends):
            ends, own, out = endpoints(edges, rows), out[: len(rows)], out[len(rows) :]
            own[:, 0], own[:, 1] = map(nodes.find, ends)
            if not may_drop and own.min() == ABSENT:
                row, end = divmod(int(own.argmin()), 2)
                id_ = ends[end][row].as_py()
                problem = f"{show(id_)} is not a node in {nodes.origin}" if id_ else "is empty"
                raise InputError(
                    f"{rows.place(row)}: the {('source', 'target')[end]} {problem}. "
                    + unknown_endpoint_advice(edges, nodes)
                )

    return ColumnTable(edges.table, edges.ends, 2, fill, index_dtype_for(nodes.count))


def numbers(source: Columns, role: str) -> ColumnTable:
    reader = NumberReader(source.numbers(role))
    fill = partial(reader.read, source.table)
    return ColumnTable(source.table, reader.indices, len(reader.names), fill, names=reader.names)


def split_from_masks(source: Columns) -> ColumnTable:
    masks = numbers(source, "split")
    codes = np.array([Split[MASKS[role_name(name)].upper()] for name in masks.names])

    def fill(start: int, out: NDArray[Any]) -> None:
        values = np.nan_to_num(masks.read(start, start + len(out)))
        if (wrong := ~np.isin(values, (0, 1)).all(axis=1) | (values.sum(axis=1) > 1)).any():
            raise InputError(
                f"{masks.place(start + int(wrong.argmax()))}: each split's mask must be true or "
                "false, and at most one may be true."
            )
        out[:, 0] = values @ codes

    return ColumnTable(source.table, masks.indices, 1, fill)


Decoder = Callable[[pa.Array, Place], NDArray[Any]]  # From cells to their rows of numbers.


def decoded(table: FileTable, text: StoredText, columns: int, decode: Decoder) -> ColumnTable:
    """A column of names that has been stored, as the numbers that they stand for."""

    def fill(start: int, out: NDArray[Any]) -> None:
        for first, cells in text.read_rows(start, start + len(out)):
            values = decode(cells, lambda row: table.place(first + row))  # noqa: B023
            out[first - start :][: len(cells)] = values.reshape(len(cells), -1)

    return ColumnTable(table, [], columns, fill, "int32")
