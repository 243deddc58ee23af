"""Hop 0 of a propagation: a matrix with a row for each node, which can fill a slab."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from pipeline.engine.arrays import ArrayLayout, StoredArray, put_columns
from pipeline.engine.shared import Workspace
from pipeline.stages.in_place import InPlaceFeatures
from pipeline.stages.neighbor2seq.slab import Slab

SEGMENTS_PER_BLOCK = 16
CORE_SECONDS_PER_VALUE = 1.5e-9


class ColumnSource(ABC):
    layout: ArrayLayout  # How the matrix is cut into lanes.
    blocks: int  # `load` is called for each.
    reads: Sequence[StoredArray] = ()
    title = "columns"
    note = "slab_columns"  # The name under which `pipeline plan` gives its slabs' width.
    hops_setting = "neighbor2seq.hops"
    shared_bytes = 0

    @property
    def row_starts(self) -> list[int]:
        return [*range(0, self.layout.rows, self.layout.block_rows), self.layout.rows]

    @property
    def load_bytes(self) -> int:
        """A chunk, and the lists of a block's rows."""
        return self.layout.block_rows * (self.layout.row_bytes + 24)

    def load_seconds(self, lanes: int) -> float:
        return self.layout.rows * lanes * self.layout.row_shape[0] * CORE_SECONDS_PER_VALUE

    @property
    def segment_rows(self) -> int:
        """So many rows are put together at a time: few enough to stay in cache."""
        return max(self.layout.block_rows // SEGMENTS_PER_BLOCK, 1)

    def lane_name(self, lane: int) -> str:
        return f"lane{lane}"

    def stream(self, block: int) -> str | None:
        return None

    @abstractmethod
    def load(self, slab: Slab, space: Workspace, block: int) -> slice:
        """Put one block of rows into each of the slab's lanes. Returns their nodes."""


class StoredColumns(ColumnSource):
    def __init__(self, array: StoredArray) -> None:
        self.layout, self.blocks, self.reads = array.layout, array.layout.blocks, [array]

    def load(self, slab: Slab, space: Workspace, block: int) -> slice:
        nodes = slice(*self.layout.bounds(block))
        for rows, column, values in self.reads[0].tiles(block, slab.lanes, space):
            put_columns(values, slab.values[nodes][rows], column)
        return nodes


class InPlaceColumns(StoredColumns):
    def __init__(self, array: InPlaceFeatures, threads: int) -> None:
        super().__init__(array)
        self._array, self._threads = array, threads

    @property
    def load_bytes(self) -> int:
        return super().load_bytes + self._array.reader_bytes

    def load_seconds(self, lanes: int) -> float:
        return super().load_seconds(lanes) + self._array.read_seconds(lanes)

    def stream(self, block: int) -> str | None:
        """Each thread inflates a stretch of its own, from a place that an earlier pass has left."""
        stretch = block * self._threads // self.blocks
        return f"stretch {stretch}" if self._array.access.is_compressed else None


class Ones(ColumnSource):
    """Its hops are the mass."""

    title = "the mass, column"
    note = "mass_columns"

    def __init__(self, features: ArrayLayout) -> None:
        self.layout = features.model_copy(update={"columns": 1, "lane_columns": 1})
        self.blocks = features.blocks

    def lane_name(self, lane: int) -> str:
        return "mass"

    def load(self, slab: Slab, space: Workspace, block: int) -> slice:
        slab.values[nodes := slice(*self.layout.bounds(block))] = 1
        return nodes
