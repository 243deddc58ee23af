"""How a graph is cut into blocks and lanes.

Only the graph's counts decide this. The budget has no say, so another --memory or --workers finds
the same units, and keeps those that are finished.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.engine.arrays import ArrayLayout, ceil_div, ceil_power_of_two, floor_power_of_two
from pipeline.kernels.csr import MAX_BLOCK_ROWS
from pipeline.kernels.prefetch import LINE_COLUMNS
from pipeline.sources.base import GraphShape


def index_dtype_for(nodes: int) -> str:
    return "int32" if nodes <= np.iinfo(np.int32).max else "int64"


@dataclass(frozen=True)
class Geometry:
    shape: GraphShape
    min_chunk_bytes: int

    @cached_property
    def chunk_bytes(self) -> int:
        """A thread holds a few times this. It grows with the graph to keep the files few."""
        return ceil_power_of_two(
            max(self.min_chunk_bytes, self.shape.nodes, self.shape.edges // 64)
        )

    @property
    def index_dtype(self) -> str:
        return index_dtype_for(self.shape.nodes)

    @property
    def index_bytes(self) -> int:
        return np.dtype(self.index_dtype).itemsize

    @property
    def edges(self) -> ArrayLayout:
        return self._table(self.index_dtype, self.shape.edges, 2, self.chunk_bytes // 8)

    @property
    def features(self) -> ArrayLayout:
        """A lane is one cache line of columns, or more while all nodes' rows of it stay small."""
        nodes, columns = self.shape.nodes, self.shape.features
        widest = LINE_COLUMNS * max(2 * self.chunk_bytes // (4 * LINE_COLUMNS * nodes), 1)
        lines = ceil_div(ceil_div(columns, ceil_div(columns, widest)), LINE_COLUMNS)
        layout = self._table("float32", nodes, columns, self.chunk_bytes // (2 * columns))
        return layout.model_copy(update={"lane_columns": min(lines * LINE_COLUMNS, columns)})

    @property
    def lane_columns(self) -> int:
        return self.features.row_shape[0]

    @property
    def joined_features_bytes(self) -> int:
        """The peak of putting the lanes of one block of features side by side, for a bundle."""
        features = self.features
        return features.block_rows * (features.row_bytes * (features.lanes + 3) + 8)

    @property
    def labels(self) -> ArrayLayout:
        columns = self.shape.label_columns
        block_rows = self.chunk_bytes // (8 * columns)
        if columns == 1:
            return self._table("int32", self.shape.nodes, None, block_rows)
        return self._table("int8", self.shape.nodes, columns, block_rows)

    @property
    def split(self) -> ArrayLayout:
        return ArrayLayout.whole("int8", self.shape.nodes)

    @property
    def csr_block_entries(self) -> int:
        return self.chunk_bytes // 4

    @property
    def csr_block_rows(self) -> int:
        """At most. Not far above a usual block's, so that a plan's memory is near the real one."""
        nodes, edges = self.shape.nodes, self.shape.edges
        usual = ceil_div(self.csr_block_entries * nodes, max(2 * edges, 1))
        return min(self.chunk_bytes // (4 * LINE_COLUMNS), 5 * usual // 4, MAX_BLOCK_ROWS, nodes)

    @property
    def usual_max_degree(self) -> int:
        """What a forecast takes it for, until csr has counted."""
        return min(self.shape.nodes, self.csr_block_entries // 16)

    @staticmethod
    def _table(dtype: str, rows: int, columns: int | None, most_block_rows: int) -> ArrayLayout:
        block_rows = min(floor_power_of_two(most_block_rows), ceil_power_of_two(rows))
        return ArrayLayout(dtype=dtype, rows=rows, block_rows=block_rows, columns=columns)
