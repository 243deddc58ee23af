"""One hop: each output row is a scaled sum of rows of a slab, which may be weighted.

The work is random reads, so speed is a matter of how many are in flight. The inner loop is written
in LLVM's own form to get what Numba does not give: a prefetch of the row some entries ahead, and a
sum that stays in vector registers because its width is a constant.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from pipeline.kernels import kernel
from pipeline.kernels.csr import Indices
from pipeline.kernels.prefetch import LINE_BYTES, LINE_COLUMNS, emit_prefetch
from pipeline.kernels.sweep import Sweep, sum_runs
from pipeline.kernels.weights import Weights, emit_weight

TILE_COLUMNS = 128  # A wider slab is summed in tiles, as wider sums would spill from registers.
TILE_WIDTHS = (1, 2, 4, 8, *range(LINE_COLUMNS, TILE_COLUMNS + 1, LINE_COLUMNS))
# Entries are summed in float32 in runs of this many, and the runs in float64. A hub's error then
# stays that of a short row, where a plain float32 sum of a million entries can be off by 1%.
RUN_ENTRIES = 128
PREFETCH_ENTRIES = 64  # Measured: 16 is slower everywhere, and over 64 on older processors.
FLOAT32_MAX = float(np.finfo(np.float32).max)


def padded_width(columns: int) -> int:
    """The narrowest slab for so many columns in which no row straddles more lines than it must."""
    if columns < LINE_COLUMNS:
        return next(width for width in TILE_WIDTHS if width >= columns)
    return -(-columns // LINE_COLUMNS) * LINE_COLUMNS


def aligned_zeros(size: int) -> NDArray[np.float32]:
    """A vector that starts on a cache line. Its memory is untouched until it is written."""
    buffer = np.zeros(size + LINE_COLUMNS, np.float32)
    return buffer[-buffer.ctypes.data % LINE_BYTES // 4 :][:size]


class Cells(NamedTuple):
    """Rows of some lanes, in memory. In a slab each row lies together, and for Zarr each lane."""

    values: NDArray[np.float32]  # A vector.
    lanes: int
    lane_columns: int
    lane_step: int
    row_step: int


def _emit_add_rows(
    _typing: Any,
    total: Any,
    slab: Any,
    column: Any,
    indices: Any,
    weights: Any,
    start: Any,
    stop: Any,
) -> Any:
    """total[tile] += weights[start:stop] @ slab[indices[start:stop], tile].

    The tile starts at `column`. Weights of None are ones.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        total, slab, indices = (
            context.make_array(signature.args[position])(context, builder, arguments[position])
            for position in (0, 1, 3)
        )
        column, start, stop = (arguments[position] for position in (2, 5, 6))
        i64 = ir.IntType(64)
        slab_width = builder.extract_value(slab.shape, 1)
        columns_left = builder.sub(slab_width, column)
        last_entry = builder.sub(indices.nitems, i64(1))

        def minimum(left: Any, right: Any) -> Any:
            return builder.select(builder.icmp_signed("<", left, right), left, right)

        def tile_of(entry: Any) -> Any:
            node = builder.sext(builder.load(builder.gep(indices.data, [entry])), i64)
            return builder.gep(slab.data, [builder.add(builder.mul(node, slab_width), column)])

        def load(pointer: Any, vector_type: Any) -> Any:
            return builder.load(builder.bitcast(pointer, vector_type.as_pointer()), align=4)

        tile_width = minimum(columns_left, i64(TILE_COLUMNS))
        for width in TILE_WIDTHS:
            # A vector for each cache line. LLVM takes apart one whose width is no power of two.
            floats, doubles = (
                ir.VectorType(kind(), min(width, LINE_COLUMNS))
                for kind in (ir.FloatType, ir.DoubleType)
            )
            lines = [i64(first) for first in range(0, width, LINE_COLUMNS)]
            with builder.if_then(builder.icmp_signed("==", tile_width, i64(width))):
                sums = [cgutils.alloca_once_value(builder, floats(None)) for _ in lines]
                with cgutils.for_range(builder, stop, start=start) as loop:
                    ahead = builder.add(loop.index, i64(PREFETCH_ENTRIES))
                    upcoming = tile_of(minimum(ahead, last_entry))
                    for line in lines:
                        emit_prefetch(builder, builder.gep(upcoming, [line]))
                    tile = tile_of(loop.index)
                    weigh = emit_weight(context, builder, weights, arguments[4], loop.index)
                    for line, running in zip(lines, sums, strict=True):
                        row = weigh(load(builder.gep(tile, [line]), floats))
                        builder.store(builder.fadd(builder.load(running), row), running)
                for line, running in zip(lines, sums, strict=True):
                    place = builder.gep(total.data, [builder.add(column, line)])
                    run_sum = builder.fpext(builder.load(running), doubles)
                    added = builder.fadd(load(place, doubles), run_sum)
                    builder.store(added, builder.bitcast(place, doubles.as_pointer()), align=8)

    number = types.int64
    return types.void(total, slab, number, indices, weights, number, number), generate


_add_rows: Any = intrinsic(_emit_add_rows)


@kernel
def propagate(
    indptr: NDArray[np.int64],
    indices: Indices,
    nodes: NDArray[np.int64],
    self_loops: bool,
    weights: Weights,
    row_scale: NDArray[np.float64],
    slab: NDArray[np.float32],
    out: Cells,
    places: NDArray[np.int64],
    sweep: Sweep,
) -> int:
    """Row places[i] of `out` becomes row_scale[i] * (the sum of its neighbours' weighted rows).

    indptr: (rows + 1,). nodes: (rows,), the node of each row, which `self_loops` adds to the sum.
    indices: these rows' entries, and no others. sweep: with no room, a row is summed at a time.
    slab: (n, padded_width(lanes * lane_columns)), contiguous.
    A column's result does not depend on the slab's width. Returns how many rows were done before
    one was out of range. That one is written too.
    """
    values, lanes, lane_columns, lane_step, row_step = out
    width = slab.shape[1]
    assert width <= TILE_COLUMNS or not len(sweep.pairs)
    total, run, runs = np.empty(width, np.float64), 0, 0
    for row in range(len(nodes)):
        for column in range(width):
            total[column] = 0.0
        for column in range(0, width, TILE_COLUMNS):
            if self_loops:
                _add_rows(total, slab, column, nodes, weights.loops, row, row + 1)
            for start in range(indptr[row], indptr[row + 1], RUN_ENTRIES):
                if not len(sweep.pairs):
                    stop = min(start + RUN_ENTRIES, indptr[row + 1])
                    _add_rows(total, slab, column, indices, weights.entries, start, stop)
                    continue
                if run == runs:
                    run = 0
                    runs = sum_runs(
                        indptr, indices, weights.entries, row, start, RUN_ENTRIES, slab, sweep
                    )
                for each in range(width):
                    total[each] += sweep.sums[run, each]
                run += 1
        scale, overflowed = row_scale[row], False
        for lane in range(lanes):
            first = places[row] * row_step + lane * lane_step
            for column in range(lane_columns):
                # An unsigned index spares Numba's check for negative ones, so this vectorises.
                value = total[np.uint64(lane * lane_columns + column)] * scale
                overflowed |= not abs(value) <= FLOAT32_MAX
                values[np.uint64(first + column)] = value
        if overflowed or 0 < total[0] * scale < weights.least_result:
            return row
    return len(nodes)


@kernel
def take_rows(
    cells: Cells, places: NDArray[np.int64], first_lane: int, out: NDArray[np.float32]
) -> None:
    """Fill `out` with these rows, from that lane on, for as many columns as it has."""
    values, _, lane_columns, lane_step, row_step = cells
    for row in range(len(places)):
        first = places[row] * row_step + first_lane * lane_step
        for start in range(0, out.shape[1], lane_columns):
            for column in range(min(lane_columns, out.shape[1] - start)):
                out[row, np.uint64(start + column)] = values[np.uint64(first + column)]
            first += lane_step


@kernel
def put_rows(
    values: NDArray[np.float32],
    nodes: NDArray[np.int64],
    first_column: int,
    slab: NDArray[np.float32],
) -> None:
    """slab[nodes, first_column:...] = values."""
    for row in range(len(nodes)):
        node = nodes[row]
        for column in range(values.shape[1]):
            slab[node, np.uint64(first_column + column)] = values[row, column]


@kernel
def scale_rows(
    nodes: NDArray[np.int64], node_scale: NDArray[np.float32], slab: NDArray[np.float32]
) -> None:
    for node in nodes:
        scale = node_scale[node]
        for column in range(slab.shape[1]):
            slab[node, column] *= scale
