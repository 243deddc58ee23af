"""Hop 0 of a propagation: a matrix with a row for each node, which can fill a slab."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from pipeline.engine.arrays import ArrayLayout, StoredArray
from pipeline.engine.shared import Workspace
from pipeline.stages.neighbor2seq.slab import Slab

SEGMENTS_PER_BLOCK = 16


class ColumnSource(ABC):
    layout: ArrayLayout  # How the matrix is cut into lanes.
    blocks: int  # `load` is called for each.
    reads: Sequence[StoredArray] = ()
    title = "columns"
    hops_setting = "neighbor2seq.hops"
    shared_bytes = 0

    @property
    def load_bytes(self) -> int:
        return self.layout.block_rows * (self.layout.row_bytes + 8)

    @property
    def segment_rows(self) -> int:
        """So many rows are put together at a time: few enough to stay in cache."""
        return max(self.layout.block_rows // SEGMENTS_PER_BLOCK, 1)

    def lane_name(self, lane: int) -> str:
        return f"lane{lane}"

    @abstractmethod
    def load(self, slab: Slab, space: Workspace, block: int) -> None:
        """Put one block of rows into each of the slab's lanes."""


class StoredColumns(ColumnSource):
    def __init__(self, array: StoredArray) -> None:
        self.layout, self.blocks, self.reads = array.layout, array.layout.blocks, [array]

    def load(self, slab: Slab, space: Workspace, block: int) -> None:
        nodes = np.arange(*self.layout.bounds(block))
        for lane in slab.lanes:
            slab.put(lane, nodes, self.reads[0].read(block, lane, space=space))


class Ones(ColumnSource):
    """Its hops are the mass."""

    title = "the mass, column"

    def __init__(self, features: ArrayLayout) -> None:
        self.layout = features.model_copy(update={"columns": 1, "lane_columns": 1})
        self.blocks = features.blocks

    def lane_name(self, lane: int) -> str:
        return "mass"

    def load(self, slab: Slab, space: Workspace, block: int) -> None:
        nodes = np.arange(*self.layout.bounds(block))
        slab.put(0, nodes, np.ones((len(nodes), 1), np.float32))
