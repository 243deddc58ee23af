"""Takes one slab of columns at a time through all the hops.

Columns are independent. A slab holds some lanes of the previous hop, for every node, and the CSR
streams past it. A unit is one hop of one lane of one row block. It writes the target rows, which go
into the bundle, apart from the other rows, which only the next hop reads and which are then freed.

P is never formed: P Z = diag(row scale) (A + I) diag(node scale) Z.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from hopmill.errors import InputError
from pipeline.engine.arrays import ArrayLayout, ChunkRecord, StoredArray, ceil_div
from pipeline.engine.budget import Budget, Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.direct import ALIGNMENT
from pipeline.engine.stage import Phase, Task
from pipeline.engine.workspace import Workspace
from pipeline.kernels.csr import Indices, copy_rows
from pipeline.kernels.hops import LINE_BYTES, aligned_zeros, fill_slab, padded_width, propagate
from pipeline.stages.neighbor2seq.reach import Depths
from pipeline.stages.neighbor2seq.view import View

ALIGNED_ROWS = ALIGNMENT // LINE_BYTES

Slab = NDArray[np.float32]
Loads = tuple[Sequence[Callable[[], None]], list[StoredArray]]  # What fills a slab, and from what.


@dataclass(frozen=True)
class Lane:
    """A lane of the features or, without an index, the column of ones whose hops are the mass."""

    index: int | None
    columns: int
    prefix: str  # Tells the training graph's arrays from the whole graph's.

    def name(self, hop: int) -> str:
        return f"{self.prefix}hop{hop}-{'mass' if self.index is None else f'lane{self.index}'}"

    def targets(self, hop: int) -> str:
        return f"{self.name(hop)}-targets"

    def others(self, hop: int) -> str:
        return f"{self.name(hop)}-others"


def mass_lane(view: View) -> Lane:
    return Lane(None, 1, view.prefix)


def column_lanes(view: View) -> list[Lane]:
    layout = view.sizing.geometry.features
    return [Lane(index, layout.row_shape[0], view.prefix) for index in range(layout.lanes)]


class Propagation:
    has_mass = True
    subject = "columns"
    setting = "neighbor2seq.hops"

    def __init__(self, build: Build, view: View, depths: Depths) -> None:
        self._build, self._view, self._csr, self._features = build, view, view.csr, view.features
        self._depths, self._sizing, self._settings = depths, view.sizing, view.sizing.settings
        self._hops = range(1, self._settings.hops + 1)
        self._node_scale = np.empty(0, np.float32)

    def phases(self, budget: Budget) -> Generator[Phase, None, None]:
        lanes, mass = column_lanes(self._view), [mass_lane(self._view)] * self.has_mass
        self._declare([*mass, *lanes])
        if self._settings.operator == "symmetric":
            self._node_scale = np.empty(len(self._depths), np.float32)
            for block in self._csr.blocks:
                self._node_scale[self._csr.rows(block)] = self._scale(self._csr.degrees(block))

        per_slab = self._sizing.lanes_per_slab(budget)
        memory = self._sizing.hop_memory(per_slab)
        buffer = aligned_zeros(len(self._depths) * padded_width(per_slab * lanes[0].columns))
        # The mass is quick, and under `walk` the likeliest to overflow.
        slabs = {"the mass": mass}
        for first in range(0, len(lanes), per_slab):
            last = min((first + per_slab) * lanes[0].columns, self._sizing.geometry.shape.features)
            title = f"{self.subject} {first * lanes[0].columns}-{last - 1}"
            slabs[title] = lanes[first:][:per_slab]
        for title, slab_lanes in slabs.items():
            for hop in self._hops:
                # A run under another budget may have left these lanes at different hops.
                if behind := [lane for lane in slab_lanes if not self._is_done(lane, hop)]:
                    yield self._phase(f"hop {hop} of {title}", hop, behind, buffer, memory)
                if hop > 1:
                    self._build.free(lane.others(hop - 1) for lane in slab_lanes)

    def _declare(self, lanes: Sequence[Lane]) -> None:
        layouts: dict[str, ArrayLayout] = {}
        blocks, most_rows = len(self._csr.blocks), self._sizing.block_rows
        for lane in lanes:
            layout = ArrayLayout.ragged("float32", blocks, most_rows, lane.columns)
            layouts |= {lane.targets(hop): layout for hop in self._hops}
            layouts |= {lane.others(hop): layout for hop in self._hops[:-1]}
        self._build.declare(layouts)

    def _is_done(self, lane: Lane, hop: int) -> bool:
        return all(_unit(lane, hop, block) in self._build.receipts for block in self._csr.blocks)

    def _phase(
        self, title: str, hop: int, lanes: Sequence[Lane], buffer: Slab, memory: Memory
    ) -> Phase:
        nodes, width = len(self._depths), padded_width(len(lanes) * lanes[0].columns)
        slab = buffer[: nodes * width].reshape(nodes, width)
        tasks, space = [], Workspace()
        for block in self._csr.blocks:
            units = {lane: _unit(lane, hop, block) for lane in lanes}
            units = {lane: unit for lane, unit in units.items() if unit not in self._build.receipts}
            run = partial(self._run_block, hop, block, lanes, units, slab, space)
            tasks.append(Task(list(units.values()), run))

        loads, reads = (
            self._first_loads(lanes, slab) if hop == 1 else self._loads(hop - 1, lanes, slab)
        )
        return Phase(title, tasks, memory, reads, loads)

    def _first_loads(self, lanes: Sequence[Lane], slab: Slab) -> Loads:
        blocks, space = range(self._features.layout.blocks), Workspace()
        loads = [partial(self._load_features, block, lanes, slab, space) for block in blocks]
        return loads, [self._features]

    def _loads(self, hop: int, lanes: Sequence[Lane], slab: Slab) -> Loads:
        blocks, space = self._csr.blocks, Workspace()
        loads = [partial(self._load_hop, hop, block, lanes, slab, space) for block in blocks]
        return loads, [self._build.array(n) for lane in lanes for n in self._arrays(lane, hop)]

    def _arrays(self, lane: Lane, hop: int) -> list[str]:
        return [lane.targets(hop), lane.others(hop)][: 1 if hop == self._settings.hops else 2]

    def _row_sets(self, hop: int, block: int) -> Iterator[NDArray[np.int64]]:
        """The block's rows in each of the hop's arrays."""
        depths = self._depths[self._csr.rows(block)]
        yield np.flatnonzero(depths == 0)
        if hop < self._settings.hops:
            yield np.flatnonzero((depths > 0) & (depths <= self._settings.hops - hop))

    def _load_features(
        self, block: int, lanes: Sequence[Lane], slab: Slab, space: Workspace
    ) -> None:
        nodes = np.arange(*self._features.layout.bounds(block))
        for position, lane in enumerate(lanes):
            if lane.index is None:
                values = np.ones((len(nodes), 1), np.float32)
            else:
                values = self._features.read(block, lane.index, space=space)
            fill_slab(values, nodes, self._node_scale, position * lane.columns, slab)

    def _load_hop(
        self, hop: int, block: int, lanes: Sequence[Lane], slab: Slab, space: Workspace
    ) -> None:
        for which, rows in enumerate(self._row_sets(hop, block)):
            nodes = rows + self._csr.row_starts[block]
            for position, lane in enumerate(lanes):
                values = self._build.array(self._arrays(lane, hop)[which]).read(block, space=space)
                fill_slab(values, nodes, self._node_scale, position * lane.columns, slab)

    def _run_block(
        self,
        hop: int,
        block: int,
        lanes: Sequence[Lane],
        units: dict[Lane, str],
        slab: Slab,
        space: Workspace,
    ) -> list[Receipt]:
        row_sets = list(self._row_sets(hop, block))
        is_needed = any(len(rows) for rows in row_sets)
        # Unless nodes are scaled, the first hop of ones is a row's count, which needs no entries.
        is_count = hop == 1 and lanes[0].index is None and not len(self._node_scale)
        graph = self._csr.read(block, space) if is_needed and not is_count else None
        chunks: dict[Lane, dict[str, ChunkRecord]] = {lane: {} for lane in units}
        for which, rows in enumerate(row_sets):
            # Each lane starts where it can go to the disk without a copy.
            shape = len(lanes), ceil_div(len(rows), ALIGNED_ROWS) * ALIGNED_ROWS, lanes[0].columns
            out = space.empty("out", shape, np.float32, self._sizing.block_rows * slab.shape[1])
            if graph is not None:
                self._multiply(hop, block, *graph, rows, slab, out, space)
            elif is_count:
                degrees = self._csr.degrees(block)[rows]
                out[0, : len(rows), 0] = (degrees + self._settings.self_loops) * self._scale(
                    degrees
                )
            offsets = self._segment_offsets(block, rows)
            for lane, values in zip(lanes, out, strict=True):
                if lane in units:
                    array = self._build.array(self._arrays(lane, hop)[which])
                    chunks[lane] |= array.write(block, values[: len(rows)], offsets=offsets)
        return [Receipt(unit=unit, chunks=chunks[lane]) for lane, unit in units.items()]

    def _segment_offsets(self, block: int, rows: NDArray[np.int64]) -> list[int]:
        return [*range(0, len(rows), self._sizing.segment_rows), len(rows)]

    def _multiply(
        self,
        hop: int,
        block: int,
        indptr: NDArray[np.int64],
        indices: Indices,
        rows: NDArray[np.int64],
        slab: Slab,
        out: NDArray[np.float32],
        space: Workspace,
    ) -> None:
        degrees = np.diff(indptr)[rows]
        if len(rows) < len(indptr) - 1:
            # The kernel prefetches along `indices`, which must then hold only what it will read.
            selected = space.empty(
                "selected", (degrees.sum(),), indices.dtype, self._sizing.block_entries
            )
            copy_rows(indptr, indices, rows, selected)
            indptr, indices = np.concatenate([[0], degrees.cumsum()]), selected
        nodes, self_loops = rows + self._csr.row_starts[block], self._settings.self_loops
        if not propagate(indptr, indices, nodes, self_loops, self._scale(degrees), slab, out):
            node = nodes[np.isfinite(out[:, : len(rows)]).all(axis=(0, 2)).argmin()]
            advice = (
                f"Counts of walks grow with every hop: use --set {self.setting}={hop - 1}, or "
                "--set neighbor2seq.operator=symmetric or mean, which stay in range."
                if self._settings.operator == "walk"
                else "Scale the features down."
            )
            raise InputError(f"Hop {hop} of node {node} is too large for float32. {advice}")

    def _scale(self, degrees: NDArray[np.int64]) -> NDArray[np.float64]:
        """D to the operator's power, with 0 where a row is empty."""
        power = {"walk": 0.0, "symmetric": -0.5, "mean": -1.0}[self._settings.operator]
        sums = (degrees + self._settings.self_loops).astype(np.float64)
        return np.power(sums, power, out=sums, where=sums > 0)


def _unit(lane: Lane, hop: int, block: int) -> str:
    return f"{lane.name(hop)}-{block}"
