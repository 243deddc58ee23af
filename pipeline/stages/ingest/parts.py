"""The parts that the features are put together from: some columns of one type of node each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.engine.arrays import ArrayLayout, ChunkRecord, StoredArray, ceil_div
from pipeline.engine.builds import Build
from pipeline.sources.base import Table


def rows_among(nodes: range, start: int, stop: int) -> tuple[int, int]:
    """Where the graph's nodes `start` to `stop` are in a table that has a row for each of these."""
    first, last = (min(max(node - nodes.start, 0), len(nodes)) for node in (start, stop))
    return first, last


class Draft(Table):
    """Columns that wait in scratch, in blocks that are cut as the features' are, or are larger."""

    def __init__(
        self, build: Build, name: str, nodes: range, block_rows: int, columns: int, dtype: str
    ) -> None:
        self.name, self.nodes, self.columns, self._block_rows = name, nodes, columns, block_rows
        self.origin: Table | None = None  # What messages name.
        last = ceil_div(nodes.stop, block_rows) if nodes else 0
        self.blocks = range(nodes.start // block_rows, last)  # Numbered among all the nodes'.
        layout = ArrayLayout.ragged(dtype, len(self.blocks), block_rows, columns)
        self.array = build.new_scratch(name, layout, len(nodes))

    def rows(self, block: int) -> tuple[int, int]:
        return rows_among(self.nodes, block * self._block_rows, (block + 1) * self._block_rows)

    def write(self, block: int, values: NDArray[Any]) -> dict[str, ChunkRecord]:
        return self.array.write(block - self.blocks.start, values)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Of one block."""
        block = (self.nodes.start + start) // self._block_rows
        first, _ = self.rows(block)
        return self.array.read(block - self.blocks.start)[start - first : stop - first]

    def read_bytes(self, rows: int) -> int:
        return self._block_rows * self.array.layout.row_bytes

    def place(self, row: int) -> str:
        return self.origin.place(row) if self.origin else super().place(row)


class Ones(Table):
    name, columns = "a node type's mask", 1

    def __init__(self, rows: int) -> None:
        self._rows = rows

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return np.ones((min(stop, self._rows) - start, 1), np.uint8)

    def read_bytes(self, rows: int) -> int:
        return rows


@dataclass(frozen=True)
class Part:
    table: Table  # With a row for each of `nodes`.
    names: Sequence[str]  # Of the features.
    nodes: range
    is_packed: bool = False  # Each feature is a bit of the table's numbers.

    @property
    def scratch(self) -> list[StoredArray]:
        return [self.table.array] if isinstance(self.table, Draft) else []


def stream_at(parts: Sequence[Part], node: int) -> str | None:
    """That of the first of these that has this node, and is read in order."""
    streams = (p.table.stream(node - p.nodes.start) for p in parts if node in p.nodes)
    return next(filter(None, streams), None)
