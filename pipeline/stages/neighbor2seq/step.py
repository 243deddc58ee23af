"""What the threads do for one hop of one slab, a block of rows at a time.

A block is loaded or computed. Then whatever is wanted of it is stored, or written to the bundle.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

from hopmill.errors import InputError
from pipeline.engine.arrays import ChunkRecord, StoredArray, ceil_div
from pipeline.engine.builds import Receipt
from pipeline.engine.direct import ALIGNMENT
from pipeline.engine.phases import Work
from pipeline.engine.shared import Workspace
from pipeline.kernels.csr import keep_rows
from pipeline.kernels.hops import FLOAT32_MAX, Cells, propagate, take_rows
from pipeline.kernels.prefetch import LINE_BYTES
from pipeline.kernels.weights import UNWEIGHTED
from pipeline.stages.neighbor2seq.columns import Ones
from pipeline.stages.neighbor2seq.propagation import OTHERS, TARGETS, Propagation
from pipeline.stages.neighbor2seq.reach import Reach
from pipeline.stages.neighbor2seq.slab import Slab, new_sweep

ALIGNED_ROWS = ALIGNMENT // LINE_BYTES
FLOAT32_TINY = float(np.finfo(np.float32).tiny)  # Smaller values lose digits.
Rows = NDArray[np.int64]


@dataclass(frozen=True)
class Step:
    propagation: Propagation
    reach: Reach
    hop: int
    lanes: range
    source: Slab | None  # The hop before. Without it, this hop is loaded.
    result: Slab | None  # Without it, a block's rows are held only while they are written.
    # By lane: the array of its target rows and, for a checkpoint, that of its other rows.
    stores: Mapping[int, Sequence[StoredArray]] = field(default_factory=dict)
    bundle_work: Mapping[int, Sequence[Work]] = field(default_factory=dict)  # By block.
    is_last: bool = False  # No hop reads it.
    space: Workspace = field(default_factory=Workspace)

    def work(self) -> list[Work]:
        """For each block that has to be written, or that the next hop will look for in memory."""
        each, receipts, work = self.propagation, self.propagation.build.receipts, []
        blocks = len(each.row_starts(self.hop)) - 1 if self.hop else each.columns.blocks
        checkpoint = each.checkpoint(self.lanes, self.hop) if self.hop and self.result else []
        for block in range(blocks):
            units = {lane: self._unit(lane, block) for lane in self.stores}
            units = {lane: unit for lane, unit in units.items() if unit not in receipts}
            writers = [w for w in self.bundle_work.get(block, ()) if w.is_pending(receipts)]
            is_stored = bool(checkpoint) and all(array.is_present(block) for array in checkpoint)
            if (self.result and not self.is_last) or units or writers:
                work.append(
                    Work(
                        [*units.values(), *(unit for writer in writers for unit in writer.units)],
                        partial(self._run, block, is_stored, [*units], writers),
                        stream=None if self.hop else each.columns.stream(block),
                        bundle_bytes=sum(writer.bundle_bytes for writer in writers),
                    )
                )
        return work

    def _unit(self, lane: int, block: int) -> str:
        is_checkpoint = len(self.stores[lane]) > 1 or self.hop == self.propagation.hops
        return (
            f"{self.propagation.name(lane, self.hop)}{'' if is_checkpoint else '-targets'}-{block}"
        )

    def _run(
        self, block: int, is_stored: bool, lanes: Sequence[int], writers: Sequence[Work]
    ) -> list[Receipt]:
        each, slab = self.propagation, self.result
        if self.hop:
            first, rows = each.graph.csr.row_starts[block], self.reach.rows(self.hop, block)
        else:
            assert slab is not None
            filled = each.columns.load(slab, self.space, block)
            first, rows = filled.start, self.reach.targets_and_others(filled)

        cells, places = (slab.cells, [first + kind for kind in rows]) if slab else self._room(rows)
        if self.hop and slab and (is_stored or not self.source):
            for lane in self.lanes:
                for kind, nodes in enumerate(places):
                    stored = each.stored(lane, self.hop, kind)
                    slab.put(lane, nodes, stored.read(block, space=self.space))
        elif self.hop and any(map(len, rows)):
            self._multiply(block, rows, cells, places)

        offsets = each.segment_offsets(self.hop, block, rows[TARGETS]) if lanes else ()
        receipts = [self._store(block, lane, cells, places, offsets) for lane in lanes]
        each.at_hand.get()[self.hop, block] = cells, places[TARGETS]
        try:
            receipts += [receipt for writer in writers for receipt in writer.compute()]
        finally:
            del each.at_hand.get()[self.hop, block]
        if slab:
            for nodes in places:
                slab.scale(nodes)
        return receipts

    def _room(self, rows: Sequence[Rows]) -> tuple[Cells, list[Rows]]:
        """Each kind of row of each lane lies together, where it can go to the disk with no copy."""
        each, places, height = self.propagation, [], 0
        for kind in rows:
            places.append(np.arange(height, height + len(kind)))
            height += ceil_div(len(kind), ALIGNED_ROWS) * ALIGNED_ROWS
        lanes, width = len(self.lanes), each.lane_columns
        most = (each.graph.block_rows + 2 * ALIGNED_ROWS) * lanes * width
        values = self.space.empty("rows", (lanes * height * width,), np.float32, most)
        return Cells(values, lanes, width, height * width, width), places

    def _multiply(
        self, block: int, rows: Sequence[Rows], cells: Cells, places: Sequence[Rows]
    ) -> None:
        each, source = self.propagation, self.source
        csr, operator, indptr = each.graph.csr, each.operator, each.graph.csr.indptr.read(block)
        assert source is not None
        # The kinds are merged, so that the CSR is read once, in its order.
        where = np.full(len(indptr) - 1, -1)
        for kind, its_places in zip(rows, places, strict=True):
            where[kind] = its_places
        wanted = np.flatnonzero(where >= 0)
        sums = csr.row_sums(block) if csr.is_weighted else np.diff(indptr)
        where, sums = where[wanted], sums[wanted].astype(np.float64, copy=False)
        scale, is_mass = operator.row_scale(sums), isinstance(each.columns, Ones)
        # A model divides by the mass. Under `walk`, small weights can shrink it to nothing.
        least = FLOAT32_TINY if is_mass and operator.name == "walk" else 0.0

        # Unless nodes are scaled, the first hop of ones is a row's sum, which needs no entries.
        if self.hop == 1 and is_mass and not operator.scales_nodes:
            mass = (sums + operator.self_loops) * scale
            if len(bad := np.flatnonzero((mass > FLOAT32_MAX) | (mass > 0) & (mass < least))):
                raise self._out_of_range(csr.row_starts[block] + wanted[bad[0]], mass[bad[0]] < 1)
            cells.values[where] = mass
            return
        # The kernel prefetches along `indices`, which must then hold only what it will read.
        indices, weights = csr.indices.read(block, space=self.space), UNWEIGHTED
        if csr.is_weighted:
            values, kept = csr.weights.read(block, space=self.space), indptr.copy()
            keep_rows(kept, values.view(np.int32), wanted)  # As it is compiled for those already.
            weights = operator.balance(kept, sums, values, scale)._replace(least_result=least)
        indices = indices[: keep_rows(indptr, indices, wanted)]
        wanted += csr.row_starts[block]
        slab, loops = source.values, operator.self_loops
        sweep = new_sweep(len(slab), slab.shape[1], csr.is_weighted, self.space)
        done = propagate(indptr, indices, wanted, loops, weights, scale, slab, cells, where, sweep)
        if done < len(wanted):
            is_small = abs(cells.values[where[done] * cells.row_step]) <= least
            raise self._out_of_range(wanted[done], bool(least) and is_small)

    def _store(
        self, block: int, lane: int, cells: Cells, places: Sequence[Rows], offsets: Sequence[int]
    ) -> Receipt:
        chunks: dict[str, ChunkRecord] = {}
        place, width = self.lanes.index(lane), cells.lane_columns
        for kind, array in enumerate(self.stores[lane]):
            shape = len(places[kind]), width
            if self.result:
                most = array.layout.block_rows * width
                values = self.space.empty("chunk of float32", shape, np.float32, most)
                take_rows(cells, places[kind], place, values)
            else:
                first = place * cells.lane_step + width * int(places[kind][:1].sum())
                values = cells.values[first:][: shape[0] * width].reshape(shape)
            chunks |= array.write(block, values, offsets=() if kind == OTHERS else offsets)
        return Receipt(chunks=chunks)

    def _out_of_range(self, node: int, is_small: bool) -> InputError:
        each = self.propagation
        is_weighted = each.graph.csr.is_weighted
        if each.operator.name == "walk":
            cause = (
                "Every hop multiplies by the weights: bring them nearer to 1, or"
                if is_weighted
                else "Counts of walks grow with every hop:"
            )
            advice = (
                f"{cause} use --set {each.columns.hops_setting}={self.hop - 1}, or "
                "--set neighbor2seq.operator=symmetric or mean, which stay in range."
            )
        elif is_weighted and each.operator.scales_nodes:  # A directed graph's hops can grow.
            advice = "Scale the features down, or use --set neighbor2seq.operator=mean."
        else:
            advice = "Scale the features down."
        size = "small" if is_small else "large"
        return InputError(f"Hop {self.hop} of node {node} is too {size} for float32. {advice}")
