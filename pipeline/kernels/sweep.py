"""Sums many runs of a CSR's entries at once, going through the slab one range after another.

In a slab of gigabytes, finding a row's page takes longer than reading the row, as the page tables
are far larger than the cache. Those of one range stay in it.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from pipeline.kernels import kernel
from pipeline.kernels.csr import COLUMN_BITS, MAX_NODES, Indices
from pipeline.kernels.prefetch import LINE_COLUMNS, prefetch
from pipeline.kernels.weights import Floats, emit_weight

PREFETCH_ENTRIES = 32


def _emit_add_row(
    _typing: Any, sums: Any, _run: Any, slab: Any, _node: Any, weights: Any, _entry: Any
) -> Any:
    """sums[run] += slab[node] * weights[entry], a cache line at a time.

    Numba would first check for an overlap. Weights of None are ones.
    """

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        target = context.make_array(sums)(context, builder, arguments[0])
        source = context.make_array(slab)(context, builder, arguments[2])
        width, i64 = builder.extract_value(source.shape, 1), ir.IntType(64)
        weigh = emit_weight(context, builder, weights, arguments[4], arguments[5])

        def line(array: Any, row: Any, column: Any) -> Any:
            pointer = builder.gep(array.data, [builder.add(builder.mul(row, width), column)])
            vector = ir.VectorType(ir.FloatType(), LINE_COLUMNS)
            return builder.bitcast(pointer, vector.as_pointer())

        with cgutils.for_range_slice(builder, i64(0), width, i64(LINE_COLUMNS)) as (column, _):
            into, added = line(target, arguments[1], column), line(source, arguments[3], column)
            added = weigh(builder.load(added, align=4))
            builder.store(builder.fadd(builder.load(into, align=4), added), into, align=4)

    return types.void(sums, types.int64, slab, types.int64, weights, types.int64), generate


_add_row: Any = intrinsic(_emit_add_row)


class Sweep(NamedTuple):
    """The room that it takes."""

    range_bits: int  # A range is 2^bits rows.
    pairs: NDArray[np.int64]  # Each entry, as `run << COLUMN_BITS | node`.
    pair_weights: Floats | None  # None exactly if the entries' are.
    bounds: NDArray[np.int64]  # (runs + 1,)
    sums: NDArray[np.float32]  # (runs, the slab's width)


@kernel
def sum_runs(
    indptr: NDArray[np.int64],
    indices: Indices,
    weights: Floats | None,
    row: int,
    start: int,
    run_entries: int,
    slab: NDArray[np.float32],
    sweep: Sweep,
) -> int:
    """Sum as many runs as there is room for, from this entry of this row. Returns how many.

    A row's entries ascend, so each run is summed in its own order, and to the same bits.
    """
    bits, pairs, pair_weights, bounds, sums = sweep
    runs, bounds[0], width = 0, start, slab.shape[1]
    while runs < len(sums) and bounds[runs] + run_entries - start <= len(pairs):
        if bounds[runs] == len(indices):
            break
        while indptr[row + 1] <= bounds[runs]:
            row += 1
        bounds[runs + 1] = min(bounds[runs] + run_entries, indptr[row + 1])
        runs += 1

    cursors = np.zeros((len(slab) >> bits) + 2, np.int64)
    for node in indices[start : bounds[runs]]:
        cursors[np.uint64((node >> bits) + 1)] += 1
    cursors = cursors.cumsum()
    for run in range(runs):
        first = bounds[run]
        for offset, node in enumerate(indices[first : bounds[run + 1]]):
            place = np.uint64(node >> bits)
            pairs[np.uint64(cursors[place])] = run << COLUMN_BITS | node
            if weights is not None:
                weight = weights[np.uint64(first + offset)]
                pair_weights[np.uint64(cursors[place])] = weight  # type: ignore[index]
            cursors[place] += 1

    sums[:runs] = 0
    count = bounds[runs] - start
    for entry in range(count):
        ahead = pairs[np.uint64(min(entry + PREFETCH_ENTRIES, count - 1))]
        for column in range(0, width, LINE_COLUMNS):
            prefetch(slab, (ahead & MAX_NODES - 1) * width + column)
            prefetch(sums, (ahead >> COLUMN_BITS) * width + column)
        pair = pairs[entry]
        _add_row(sums, pair >> COLUMN_BITS, slab, pair & MAX_NODES - 1, pair_weights, entry)
    return runs
