"""A table whose rows name their nodes by id, put into the nodes' order on disk.

Each block of its rows is stored sorted by node, with a segment for each range of nodes. Reading
some nodes then takes their segments of every block.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.engine.arrays import ArrayLayout, ceil_div, ceil_power_of_two, floor_power_of_two
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.phases import Work
from pipeline.kernels.ids import ABSENT
from pipeline.sources.base import Table
from pipeline.stages.ingest.blocks import block_units
from pipeline.stages.ingest.nodes import Nodes
from pipeline.stages.ingest.signs import unknown_id_advice
from pipeline.stages.ingest.stored_text import StoredText

MAX_SEGMENTS = 256  # Each has a checksum in every block's receipt.


class Joined(Table):
    """A node that has no row gets NaN."""

    def __init__(
        self,
        name: str,
        table: Table,
        ids: StoredText,
        rows: int,
        nodes: Nodes,
        build: Build,
        chunk_bytes: int,
    ) -> None:
        self.name, self.columns = table.name, table.columns
        self._key, self._table, self._ids, self._nodes = name, table, ids, nodes
        block_rows = floor_power_of_two(chunk_bytes / (4 * table.columns + 64))
        self._segment_rows = max(block_rows, ceil_power_of_two(nodes.count // MAX_SEGMENTS))
        self._layout = ArrayLayout(
            dtype="float64", rows=rows, block_rows=block_rows, columns=table.columns
        )
        pairs = self._layout.model_copy(update={"dtype": "int64", "columns": 2})
        self.arrays = (
            build.new_array(f"{name}-values", self._layout),
            build.new_array(
                f"{name}-nodes", pairs
            ),  # Each row's node, and its number in the table.
        )

    @property
    def work_bytes(self) -> int:
        rows = self._layout.block_rows
        return self._table.read_bytes(rows) + rows * (16 * self.columns + 100)

    def work(self, may_drop: bool) -> list[Work]:
        def sort(block: int) -> Receipt:
            start, stop = self._layout.bounds(block)
            found = [self._find(*piece, may_drop) for piece in self._ids.read_rows(start, stop)]
            nodes = np.concatenate([np.empty(0, np.int64), *found])
            order = np.argsort(nodes, kind="stable")[np.count_nonzero(nodes == ABSENT) :]
            segments = np.arange(ceil_div(self._nodes.count, self._segment_rows) + 1)
            offsets = np.searchsorted(nodes[order], segments * self._segment_rows).tolist()
            values = self._table.read(start, stop)[order]
            pairs = np.stack([nodes[order], start + order], axis=1)
            chunks = self.arrays[0].write(block, values, offsets=offsets)
            chunks |= self.arrays[1].write(block, pairs, offsets=offsets)
            return Receipt(chunks=chunks, found={"unmatched": len(nodes) - len(order)})

        return block_units(self._key, self._table.stream, self._layout, sort)

    def read_bytes(self, rows: int) -> int:
        return (rows + 2 * self._layout.block_rows) * (8 * self.columns + 40)

    def read(self, start: int, stop: int) -> NDArray[np.float64]:
        return self._gather(start, min(stop, self._nodes.count))[0]

    def place(self, row: int) -> str:
        if (table_row := int(self._gather(row, row + 1)[1][0])) != ABSENT:
            return self._table.place(table_row)
        return f"{self.name} has no row for the node {show(self._nodes.id_of(row))}"

    def _gather(self, start: int, stop: int) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        out = np.full((max(stop - start, 0), self.columns), np.nan)
        table_rows = np.full(len(out), ABSENT)
        for block in range(self._layout.blocks):
            for segment in range(start // self._segment_rows, ceil_div(stop, self._segment_rows)):
                nodes, rows = self.arrays[1].read(block, segment=segment).T
                wanted = slice(*np.searchsorted(nodes, [start, stop]))
                places, rows = nodes[wanted] - start, rows[wanted]
                is_repeat = (table_rows[places] != ABSENT) | (np.diff(places, prepend=-1) == 0)
                if is_repeat.any():
                    row = int(rows[is_repeat.argmax()])
                    raise InputError(
                        f"{self._table.place(row)}: the id {show(self._ids.cell(row))} is a "
                        "duplicate. A node has one row, with any several labels joined by `;`."
                    )
                if len(places):
                    out[places] = self.arrays[0].read(block, segment=segment)[wanted]
                    table_rows[places] = rows
        return out, table_rows

    def _find(self, first: int, ids: pa.Array, may_drop: bool) -> NDArray[np.int64]:
        nodes = self._nodes.find(ids)
        if not may_drop and nodes[row := int(nodes.argmin())] == ABSENT:
            columns = (piece for _, piece in self._ids.read_rows(0, self._layout.rows))
            raise InputError(
                f"{self._table.place(first + row)}: {show(ids[row].as_py())} is not a node in "
                f"{self._nodes.origin}. {unknown_id_advice(self._nodes, ([c] for c in columns))}"
            )
        return nodes
