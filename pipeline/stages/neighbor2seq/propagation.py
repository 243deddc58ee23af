"""Takes a source of columns through the hops, one slab at a time.

Columns are independent, and so each slab's phases are a chain of their own. The CSR streams past
the slab. A unit is one hop of one lane of one row block. It writes the target rows, which go into
the bundle, apart from the other rows, which only the next hop reads and which are then freed.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.errors import InputError
from pipeline.engine.arrays import ArrayLayout, ChunkRecord, StoredArray, ceil_div, join_lanes
from pipeline.engine.budget import Budget, Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.bundle_files import BundleArray
from pipeline.engine.direct import ALIGNMENT
from pipeline.engine.phases import Phase, Phases, Work
from pipeline.engine.shared import Shared, Workspace
from pipeline.kernels.csr import Indices, copy_rows
from pipeline.kernels.hops import LINE_BYTES, aligned_zeros, padded_width, propagate
from pipeline.stages.graph import Graph
from pipeline.stages.neighbor2seq.columns import ColumnSource, Ones
from pipeline.stages.neighbor2seq.reach import Reach
from pipeline.stages.neighbor2seq.slab import Operator, Slab
from pipeline.stages.targets import Targets

ALIGNED_ROWS = ALIGNMENT // LINE_BYTES
BOOKKEEPING_BYTES_PER_ROW = 80  # A unit's lists of rows and nodes, degrees, offsets and scales.
CORE_SECONDS_PER_ENTRY = 4e-9
CORE_SECONDS_PER_ENTRY_COLUMN = 0.25e-9
CACHED_NODES = 30_000_000  # Past this, finding a row's page takes longer than reading the row.
KINDS_OF_ROWS = ("targets", "others")


@dataclass(frozen=True)
class Propagation:
    build: Build
    graph: Graph
    prefix: str  # Of its arrays' and its units' names.
    columns: ColumnSource
    operator: Operator
    hops: int
    bundle_rows: Targets  # Its own targets are these, or some of them.

    @property
    def lane_columns(self) -> int:
        return self.columns.layout.row_shape[0]

    def phases(self, reach: Reach, budget: Budget) -> Phases[None]:
        lanes, nodes = range(self.columns.layout.lanes), self.graph.nodes
        per_slab, width = self.lanes_per_slab(budget), self.columns.layout.columns or 1
        buffer = Shared(aligned_zeros, nodes * padded_width(per_slab * self.lane_columns))
        node_scale = Shared(self.operator.node_scale, self.graph.csr)
        for first in lanes[::per_slab]:
            slab = Slab(buffer, node_scale, nodes, [*lanes[first:][:per_slab]], self.lane_columns)
            last = min((first + per_slab) * self.lane_columns, width) - 1
            for hop in range(1, self.hops + 1):
                title = f"hop {hop} of {self.columns.title} {first * self.lane_columns}-{last}"
                yield self._phase(title, hop, slab, reach, self._memory(per_slab))

    def lanes_per_slab(self, budget: Budget) -> int:
        """As few slabs as leave room for every worker that fits, and those of even width."""
        if not budget.allows(self._memory(1), workers=1):
            return 1  # The run is refused, with the budget that this needs.
        lanes, workers = self.columns.layout.lanes, budget.workers_for(self._memory(1))
        most = max(n for n in range(1, lanes + 1) if budget.allows(self._memory(n), workers))
        return ceil_div(lanes, ceil_div(lanes, most))

    def target_rows(self, hop: int) -> BundleArray:
        """Each piece that it produces is one segment."""
        lanes, width = range(self.columns.layout.lanes), self.columns.layout.columns or 1
        arrays = [self._array(lane, hop, "targets") for lane in lanes]

        def produce(block: int) -> Iterator[NDArray[Any]]:
            sizes = np.diff(arrays[0].offsets(block))
            buffer = np.empty((sizes.max(), width), np.float32)
            for segment, size in enumerate(sizes):
                yield join_lanes((a.read(block, segment=segment) for a in arrays), buffer[:size])

        blocks = self.bundle_rows.cut_at(self.graph.csr.row_starts)
        return BundleArray.of("float32", (width,), blocks, produce, arrays)

    def _name(self, lane: int, hop: int) -> str:
        return f"{self.prefix}hop{hop}-{self.columns.lane_name(lane)}"

    def _array(self, lane: int, hop: int, kind: str, expected_rows: float = 0) -> StoredArray:
        blocks = len(self.graph.csr.blocks)
        layout = ArrayLayout.ragged("float32", blocks, self.graph.block_rows, self.lane_columns)
        return self.build.new_scratch(f"{self._name(lane, hop)}-{kind}", layout, expected_rows)

    def _phase(self, title: str, hop: int, slab: Slab, reach: Reach, memory: Memory) -> Phase:
        csr, expected = self.graph.csr, reach.expected_rows(hop)
        written = {
            lane: [
                self._array(lane, hop, *each) for each in zip(KINDS_OF_ROWS, expected, strict=False)
            ]
            for lane in slab.lanes
        }
        before = {
            lane: [self._array(lane, hop - 1, kind) for kind in KINDS_OF_ROWS]
            for lane in slab.lanes
            if hop > 1
        }
        # A run under another budget may have left these lanes at different hops.
        pending = [
            {
                n: u
                for n in slab.lanes
                if (u := f"{self._name(n, hop)}-{b}") not in self.build.receipts
            }
            for b in csr.blocks
        ]
        slab = replace(slab, lanes=sorted({lane for units in pending for lane in units}))
        step = _Hop(self, hop, slab, reach, before, written)
        load: Callable[[int], None]
        if hop == 1:
            load, blocks = partial(self.columns.load, slab, step.space), self.columns.blocks
            reads = self.columns.reads
        else:
            load, blocks = step.load_hop_before, len(csr.blocks)
            reads = [array for lane in slab.lanes for array in before[lane]]
        entry_s = CORE_SECONDS_PER_ENTRY * (1 + 3 * (self.graph.nodes > CACHED_NODES))
        entry_s += len(slab.lanes) * self.lane_columns * CORE_SECONDS_PER_ENTRY_COLUMN
        return Phase(
            title,
            [Work([*u.values()], partial(step.compute, b, [*u])) for b, u in enumerate(pending)],
            memory,
            reads=[*reads, *reach.marks],
            writes=[array for arrays in written.values() for array in arrays],
            frees=[others for _, others in before.values()],
            loads=[partial(load, block) for block in range(blocks)],
            core_seconds=sum(expected) / self.graph.nodes * csr.entries * entry_s,
        )

    def _memory(self, lanes: int) -> Memory:
        graph, columns = self.graph, lanes * self.lane_columns
        node_bytes = 4 * padded_width(columns) + 1 + 4 * self.operator.scales_nodes
        compute_bytes = 2 * graph.block_entries * graph.geometry.index_bytes
        compute_bytes += graph.block_rows * (BOOKKEEPING_BYTES_PER_ROW + 4 * columns)
        return Memory(
            shared_bytes=graph.nodes * node_bytes + self.columns.shared_bytes,
            work_bytes=max(self.columns.load_bytes, compute_bytes),
        )


@dataclass(frozen=True)
class _Hop:
    """What the threads do for one hop of one slab."""

    propagation: Propagation
    hop: int
    slab: Slab
    reach: Reach
    before: dict[int, list[StoredArray]]  # Each lane's arrays, of the hop before and of this one.
    written: dict[int, list[StoredArray]]
    space: Workspace = field(default_factory=Workspace)

    def load_hop_before(self, block: int) -> None:
        for kind, rows in enumerate(self.reach.rows(self.hop - 1, block)):
            nodes = rows + self.propagation.graph.csr.row_starts[block]
            for lane in self.slab.lanes:
                self.slab.put(lane, nodes, self.before[lane][kind].read(block, space=self.space))

    def compute(self, block: int, pending_lanes: Sequence[int]) -> list[Receipt]:
        csr, operator, slab = self.propagation.graph.csr, self.propagation.operator, self.slab
        row_sets = self.reach.rows(self.hop, block)
        # Unless nodes are scaled, the first hop of ones is a row's count, which needs no entries.
        is_count = (
            self.hop == 1
            and isinstance(self.propagation.columns, Ones)
            and not operator.scales_nodes
        )
        entries = csr.read(block, self.space) if any(map(len, row_sets)) and not is_count else None
        chunks: dict[int, dict[str, ChunkRecord]] = {lane: {} for lane in pending_lanes}
        for kind, rows in enumerate(row_sets):
            # Each lane starts where it can go to the disk without a copy.
            aligned_rows = ceil_div(len(rows), ALIGNED_ROWS) * ALIGNED_ROWS
            shape = len(slab.lanes), aligned_rows, slab.lane_columns
            most = self.propagation.graph.block_rows * slab.values.shape[1]
            out = self.space.empty("out", shape, np.float32, most)
            if entries is not None:
                self._multiply(block, *entries, rows, out)
            elif is_count:
                degrees = csr.degrees(block)[rows]
                out[0, : len(rows), 0] = (degrees + operator.self_loops) * operator.row_scale(
                    degrees
                )
            offsets = () if kind else self._segment_offsets(block, rows)
            for lane in pending_lanes:
                values = out[slab.lanes.index(lane), : len(rows)]
                chunks[lane] |= self.written[lane][kind].write(block, values, offsets=offsets)
        return [Receipt(chunks=each) for each in chunks.values()]

    def _segment_offsets(self, block: int, rows: NDArray[np.int64]) -> list[int]:
        """Propagations for the same bundle rows cut at the same nodes, so they can be merged."""
        every = np.flatnonzero(
            self.propagation.bundle_rows.mask.get()[self.propagation.graph.csr.rows(block)]
        )
        return [
            0,
            *np.searchsorted(rows, every[:: self.propagation.columns.segment_rows][1:]).tolist(),
            len(rows),
        ]

    def _multiply(
        self,
        block: int,
        indptr: NDArray[np.int64],
        indices: Indices,
        rows: NDArray[np.int64],
        out: NDArray[np.float32],
    ) -> None:
        graph, operator, degrees = (
            self.propagation.graph,
            self.propagation.operator,
            np.diff(indptr)[rows],
        )
        if len(rows) < len(indptr) - 1:
            # The kernel prefetches along `indices`, which must then hold only what it will read.
            kept = self.space.empty("kept", (degrees.sum(),), indices.dtype, graph.block_entries)
            copy_rows(indptr, indices, rows, kept)
            indptr, indices = np.concatenate([[0], degrees.cumsum()]), kept
        nodes, scale = rows + graph.csr.row_starts[block], operator.row_scale(degrees)
        if not propagate(indptr, indices, nodes, operator.self_loops, scale, self.slab.values, out):
            node = nodes[np.isfinite(out[:, : len(rows)]).all(axis=(0, 2)).argmin()]
            fewer = f"{self.propagation.columns.hops_setting}={self.hop - 1}"
            advice = (
                f"Counts of walks grow with every hop: use --set {fewer}, or "
                "--set neighbor2seq.operator=symmetric or mean, which stay in range."
                if operator.name == "walk"
                else "Scale the features down."
            )
            raise InputError(f"Hop {self.hop} of node {node} is too large for float32. {advice}")
