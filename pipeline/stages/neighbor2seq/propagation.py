"""A source of columns under an operator, and the scratch in which its hops' rows may be stored.

Each hop of each lane has two arrays: the rows of the targets, which are for the bundle, and the
other rows that the next hop reads. Together they are a checkpoint. Neither is always written.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.engine.arrays import ArrayLayout, StoredArray, join_lanes
from pipeline.engine.builds import Build
from pipeline.engine.bundle_files import BundleArray
from pipeline.engine.shared import Shared
from pipeline.kernels.hops import Cells, take_rows
from pipeline.stages.graph import Graph
from pipeline.stages.neighbor2seq.columns import ColumnSource
from pipeline.stages.neighbor2seq.reach import Reach
from pipeline.stages.neighbor2seq.slab import Operator
from pipeline.stages.targets import Targets

KINDS_OF_ROWS = ("targets", "others")
TARGETS, OTHERS = range(2)
AtHand = dict[tuple[int, int], tuple[Cells, NDArray[np.int64]]]


@dataclass(frozen=True)
class Propagation:
    build: Build
    graph: Graph
    prefix: str  # Of its arrays' and its units' names.
    columns: ColumnSource
    operator: Operator
    hops: int
    bundle_rows: Targets
    own_targets: Callable[[], Targets] | None = None  # If they are only some of those.
    # By hop and block: target rows that are in memory just now, and their places there.
    at_hand: Shared[AtHand] = field(default_factory=lambda: Shared(dict))

    @property
    def lanes(self) -> range:
        return range(self.columns.layout.lanes)

    @property
    def lane_columns(self) -> int:
        return self.columns.layout.row_shape[0]

    def new_reach(self) -> Reach:
        """It takes memory for as long as it is kept."""
        targets = self.own_targets() if self.own_targets else self.bundle_rows
        return Reach(self.build, self.graph, self.prefix, targets, self.hops)

    def row_starts(self, hop: int) -> Sequence[int]:
        """Hop 0 is cut into blocks as the columns are, and the others as the CSR is."""
        return self.graph.csr.row_starts if hop else self.columns.row_starts

    def name(self, lane: int, hop: int) -> str:
        return f"{self.prefix}hop{hop}-{self.columns.lane_name(lane)}"

    def stored(self, lane: int, hop: int, kind: int, expected_rows: float = 0) -> StoredArray:
        blocks = len(self.row_starts(hop)) - 1
        block_rows = self.graph.block_rows if hop else self.columns.layout.block_rows
        layout = ArrayLayout.ragged("float32", blocks, block_rows, self.lane_columns)
        return self.build.new_scratch(self._array_name(lane, hop, kind), layout, expected_rows)

    def existing(self, lanes: Sequence[int], hops: Sequence[int], kind: int) -> list[StoredArray]:
        names = self.build.record.arrays.keys() - self.build.record.freed
        every = product(lanes, hops, [kind])
        return [self.stored(*each) for each in every if self._array_name(*each) in names]

    def checkpoint(self, lanes: Sequence[int], hop: int) -> list[StoredArray]:
        return [self.stored(lane, hop, kind) for lane in lanes for kind in (TARGETS, OTHERS)]

    def has_checkpoint(self, lanes: Sequence[int], hop: int) -> bool:
        return not any(array.absent_chunks() for array in self.checkpoint(lanes, hop))

    def segment_offsets(self, hop: int, block: int, rows: NDArray[np.int64]) -> list[int]:
        """Propagations for the same bundle rows cut at the same nodes, so they can be merged."""
        start, stop = self.row_starts(hop)[block : block + 2]
        every = np.flatnonzero(self.bundle_rows.mask.get()[start:stop])
        cuts = np.searchsorted(rows, every[:: self.columns.segment_rows][1:])
        return [0, *cuts.tolist(), len(rows)]

    def target_rows(self, hop: int, otherwise: BundleArray | None = None) -> BundleArray:
        """From memory, or from scratch, or else `otherwise`. A piece is one segment."""
        width, step = self.columns.layout.columns or 1, self.columns.segment_rows
        arrays = [self.stored(lane, hop, TARGETS) for lane in self.lanes]

        def produce(block: int) -> Iterator[NDArray[Any]]:
            if found := self.at_hand.get().get((hop, block)):
                cells, places = found
                buffer = np.empty((min(len(places), step), width), np.float32)
                for first in range(0, len(places), step):
                    piece = places[first : first + step]
                    take_rows(cells, piece, 0, buffer[: len(piece)])
                    yield buffer[: len(piece)]
            elif otherwise and not all(array.is_present(block) for array in arrays):
                yield from otherwise.produce(block)
            else:
                sizes = np.diff(arrays[0].offsets(block))
                buffer = np.empty((sizes.max(), width), np.float32)
                for segment, size in enumerate(sizes):
                    lanes = (array.read(block, segment=segment) for array in arrays)
                    yield join_lanes(lanes, buffer[:size])

        blocks = self.bundle_rows.cut_at(self.row_starts(hop))
        return BundleArray.of("float32", (width,), blocks, produce, () if otherwise else arrays)

    def _array_name(self, lane: int, hop: int, kind: int) -> str:
        return f"{self.name(lane, hop)}-{KINDS_OF_ROWS[kind]}"
