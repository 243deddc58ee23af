"""Columns of a user's tables, as the matrices of numbers that ingest stores."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import InitVar, dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hopmill.bundle import Split
from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.engine.arrays import ArrayLayout, ceil_div, ceil_power_of_two, floor_power_of_two
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.phases import Work
from pipeline.kernels.ids import ABSENT
from pipeline.sources.base import Table
from pipeline.sources.tables.cells import Place
from pipeline.sources.tables.names import MASKS, role_name
from pipeline.sources.tables.numbers import NumberReader
from pipeline.sources.tables.pieces import Piece
from pipeline.sources.tables.schema import Columns
from pipeline.sources.tables.table import FileTable
from pipeline.stages.ingest.blocks import block_units
from pipeline.stages.ingest.nodes import Nodes
from pipeline.stages.ingest.signs import unknown_id_advice
from pipeline.stages.ingest.stored_text import StoredText

MAX_SEGMENTS = 256  # Each has a checksum in every block's receipt.

Fill = Callable[[int, NDArray[Any]], None]  # Writes the rows from this one on.


class CountedTable(Table):
    @property
    @abstractmethod
    def rows(self) -> int: ...


class IdColumn(Protocol):
    def read_rows(self, start: int, stop: int) -> Iterator[tuple[int, pa.Array]]: ...

    def cell(self, row: int) -> str: ...


@dataclass
class ColumnTable(CountedTable):
    files: FileTable
    indices: Sequence[int]  # The columns that it reads from the files.
    columns: int
    fill: Fill
    dtype: str = "float64"
    names: Sequence[str] = ()
    extra_bytes: int = 0  # The memory that `fill` works in.

    def __post_init__(self) -> None:
        self.name = self.files.name

    @property
    def rows(self) -> int:
        return self.files.rows

    def read(self, start: int, stop: int) -> NDArray[Any]:
        out = np.empty((max(min(stop, self.files.rows) - start, 0), self.columns), self.dtype)
        self.fill(start, out)
        return out

    def read_bytes(self, rows: int) -> int:
        return self.files.reader_bytes(self.indices) + self.extra_bytes + 8 * rows * self.columns

    def stream(self, row: int) -> str | None:
        return self.files.stream(row) if self.indices else None

    def place(self, row: int) -> str:
        return self.files.place(row)


def by_pieces(
    files: FileTable, indices: Sequence[int], read_piece: Callable[[Piece, NDArray[Any]], None]
) -> Fill:
    def fill(start: int, out: NDArray[Any]) -> None:
        for piece in files.read(start, start + len(out), indices):
            read_piece(piece, out[: len(piece)])
            out = out[len(piece) :]

    return fill


def numbers(source: Columns, *roles: str) -> ColumnTable:
    reader = NumberReader([column for role in roles for column in source.numbers(role)])
    fill = by_pieces(source.table, reader.indices, reader.read_piece)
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


@dataclass
class Joined(Table):
    """A table whose rows name their nodes by id, put into the nodes' order on disk.

    Each block of its rows is stored sorted by node, with a segment for each range of nodes. Reading
    some nodes then takes their segments of every block. A node that has no row gets NaN.
    """

    key: str  # Names its units and arrays.
    table: CountedTable
    ids: IdColumn
    nodes: Nodes
    build: InitVar[Build]
    chunk_bytes: InitVar[int]

    def __post_init__(self, build: Build, chunk_bytes: int) -> None:
        self.name, self.columns, rows = self.table.name, self.table.columns, self.table.rows
        block_rows = floor_power_of_two(chunk_bytes / (4 * self.columns + 64))
        self._segment_rows = max(block_rows, ceil_power_of_two(self.nodes.count // MAX_SEGMENTS))
        self._layout = ArrayLayout(dtype="int64", rows=rows, block_rows=block_rows, columns=2)
        values = self._layout.model_copy(update={"dtype": "float64", "columns": self.columns})
        self._values = build.new_scratch(f"{self.key}-values", values)
        # Each row's node, and its number in the table.
        self._pairs = build.new_scratch(f"{self.key}-nodes", self._layout)
        self.arrays = [self._values, self._pairs]

    @property
    def work_bytes(self) -> int:
        rows = self._layout.block_rows
        return self.table.read_bytes(rows) + rows * (16 * self.columns + 100)

    def work(self, may_drop: bool, counted_as: str = "unmatched") -> list[Work]:
        """The receipts count the rows whose id is no node's."""

        def sort(block: int) -> Receipt:
            start, stop = self._layout.bounds(block)
            nodes = nodes_of(self.table, self.ids, self.nodes, start, stop, may_drop)
            order = np.argsort(nodes, kind="stable")[np.count_nonzero(nodes == ABSENT) :]
            segments = np.arange(ceil_div(self.nodes.count, self._segment_rows) + 1)
            offsets = np.searchsorted(nodes[order], segments * self._segment_rows).tolist()
            values = self.table.read(start, stop)[order]
            pairs = np.stack([nodes[order], start + order], axis=1)
            chunks = self._values.write(block, values, offsets=offsets)
            chunks |= self._pairs.write(block, pairs, offsets=offsets)
            return Receipt(chunks=chunks, found={counted_as: len(nodes) - len(order)})

        return block_units(self.key, self.table.stream, self._layout, sort)

    def read_bytes(self, rows: int) -> int:
        return (rows + 2 * self._layout.block_rows) * (8 * self.columns + 40)

    def read(self, start: int, stop: int) -> NDArray[np.float64]:
        return self._gather(start, min(stop, self.nodes.count))[0]

    def place(self, row: int) -> str:
        if (table_row := int(self._gather(row, row + 1)[1][0])) != ABSENT:
            return self.table.place(table_row)
        return f"{self.name} has no row for the node {show(self.nodes.id_of(row))}"

    def _gather(self, start: int, stop: int) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        out = np.full((max(stop - start, 0), self.columns), np.nan)
        table_rows = np.full(len(out), ABSENT)
        for block in range(self._layout.blocks):
            for segment in range(start // self._segment_rows, ceil_div(stop, self._segment_rows)):
                nodes, rows = self._pairs.read(block, segment=segment).T
                wanted = slice(*np.searchsorted(nodes, [start, stop]))
                places, rows = nodes[wanted] - start, rows[wanted]
                is_repeat = (table_rows[places] != ABSENT) | (np.diff(places, prepend=-1) == 0)
                if is_repeat.any():
                    row = int(rows[is_repeat.argmax()])
                    raise InputError(
                        f"{self.table.place(row)}: the id {show(self.ids.cell(row))} is a "
                        "duplicate. A node has one row, with any several labels joined by `;`. "
                        "For a label at each of several times, name that column under `time`."
                    )
                if len(places):
                    out[places] = self._values.read(block, segment=segment)[wanted]
                    table_rows[places] = rows
        return out, table_rows


def nodes_of(
    table: CountedTable | FileTable,
    text: IdColumn,
    nodes: Nodes,
    start: int,
    stop: int,
    may_drop: bool,
) -> NDArray[np.int64]:
    """Of these rows, whose ids are in `text`. One that is no node's is ABSENT, or an error."""
    found = [np.empty(0, np.int64)]
    for first, ids in text.read_rows(start, stop):
        found.append(nodes.find(ids))
        if not may_drop and found[-1][row := int(found[-1].argmin())] == ABSENT:
            pieces = ([piece] for _, piece in text.read_rows(0, table.rows))
            raise InputError(
                f"{table.place(first + row)}: {show(ids[row].as_py())} is not a node in "
                f"{nodes.origin}. {unknown_id_advice(nodes, pieces)}"
            )
    return np.concatenate(found)
