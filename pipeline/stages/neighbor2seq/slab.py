"""The operator, and the slab that it is applied to: some lanes of one hop, for every node."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipeline.engine.shared import Shared, Workspace
from pipeline.kernels.hops import Cells, padded_width, put_rows, scale_rows
from pipeline.kernels.prefetch import LINE_COLUMNS
from pipeline.kernels.sweep import Sweep
from pipeline.kernels.weights import Floats, Weights, scale_entries
from pipeline.stages.stored_csr import StoredCsr

DEGREE_POWERS = {"walk": 0.0, "symmetric": -0.5, "mean": -1.0}
# A slab this large is swept, in ranges of this size. A wider one has enough to read from each page.
SWEPT_BYTES, RANGE_BYTES, MOST_SWEPT_COLUMNS = 1 << 32, 1 << 29, 64
SWEEP_ENTRIES, SWEEP_RUNS = 1 << 22, 1 << 17
MOST_EXPONENT = 126  # Two to this power, and its inverse, are normal in float32.
Buffer = Shared[NDArray[np.float32]]


@dataclass(frozen=True)
class Operator:
    """P Z = diag(row scale) (A + I) diag(node scale) Z. P itself is never formed."""

    name: str
    self_loops: bool

    @property
    def scales_nodes(self) -> bool:
        return self.name == "symmetric"

    def row_scale(self, row_sums: NDArray[np.float64]) -> NDArray[np.float64]:
        """0 where a row is empty, or weighs nothing."""
        sums = row_sums + self.self_loops
        return np.power(sums, DEGREE_POWERS[self.name], out=sums, where=sums > 0)

    def balance(
        self,
        indptr: NDArray[np.int64],
        row_sums: NDArray[np.float64],
        weights: Floats,
        row_scale: NDArray[np.float64],
    ) -> Weights:
        """Move a power of two from each row's scale into its weights, in place.

        The products are in float32, and would otherwise leave its range where the result does not.
        A row is brought down as far as its scale would, or up to a weight of about 1 in all.
        """
        sums = row_sums + self.self_loops
        wanted = np.maximum(row_scale, np.reciprocal(sums, out=sums, where=sums > 0))
        exponents = np.frexp(wanted)[1] - 1
        factors = np.ldexp(np.float32(1), exponents.clip(-MOST_EXPONENT, MOST_EXPONENT))
        scale_entries(indptr, factors, weights)
        row_scale /= factors
        return Weights(weights, loops=factors)

    def node_scale(self, csr: StoredCsr) -> NDArray[np.float32]:
        """Empty if it is all ones."""
        scale = np.empty(csr.row_starts[-1] * self.scales_nodes, np.float32)
        for block in csr.blocks if self.scales_nodes else ():
            scale[csr.rows(block)] = self.row_scale(csr.row_sums(block))
        return scale


@dataclass(frozen=True)
class Slab:
    buffer: Buffer
    place: int  # It is the buffer's first slab, or its second.
    node_scale: Shared[NDArray[np.float32]]
    nodes: int
    lanes: range
    lane_columns: int

    @property
    def values(self) -> NDArray[np.float32]:
        size = self.nodes * padded_width(len(self.lanes) * self.lane_columns)
        return self.buffer.get()[self.place * size :][:size].reshape(self.nodes, -1)

    @property
    def cells(self) -> Cells:
        values, width = self.values, self.lane_columns
        return Cells(values.reshape(-1), len(self.lanes), width, width, values.shape[1])

    def put(self, lane: int, nodes: NDArray[np.int64], values: NDArray[np.float32]) -> None:
        put_rows(values, nodes, self.lanes.index(lane) * self.lane_columns, self.values)

    def scale(self, nodes: NDArray[np.int64]) -> None:
        """Turn these rows of a hop into what the next hop sums."""
        if len(node_scale := self.node_scale.get()):
            scale_rows(nodes, node_scale, self.values)


def sweep_bytes(nodes: int, width: int, is_weighted: bool) -> int:
    """0 for a slab that is not swept."""
    is_swept = LINE_COLUMNS <= width <= MOST_SWEPT_COLUMNS and 4 * nodes * width >= SWEPT_BYTES
    return is_swept * ((8 + 4 * is_weighted) * SWEEP_ENTRIES + (8 + 4 * width) * SWEEP_RUNS)


def new_sweep(nodes: int, width: int, is_weighted: bool, space: Workspace) -> Sweep:
    is_swept = sweep_bytes(nodes, width, is_weighted) > 0
    entries, runs = (SWEEP_ENTRIES, SWEEP_RUNS) if is_swept else (0, 0)
    return Sweep(
        range_bits=(RANGE_BYTES // (4 * width)).bit_length() - 1,
        pairs=space.empty("pairs", (entries,), np.int64, 0),
        pair_weights=space.empty("weights", (entries,), np.float32, 0) if is_weighted else None,
        bounds=space.empty("bounds", (runs + 1,), np.int64, 0),
        sums=space.empty("sums", (runs, width), np.float32, 0),
    )
