"""The weights of a CSR's entries: adding up repeated edges, and what the hop kernels take."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from pipeline.kernels import kernel
from pipeline.kernels.csr import COLUMN_BITS

Floats = NDArray[np.float32]
# The 6 leading bits of a float32's exponent. Values that share them are whole multiples of one
# number, and under 2^27 times it, so that 2^26 of them add up in float64 with no rounding.
BAND_SHIFT, BANDS = 25, 64


class Weights(NamedTuple):
    """Of some rows. Numba compiles a kernel anew for None, and leaves the products out."""

    entries: Floats | None
    loops: Floats | None  # Of each row's self loop.
    least_result: float = 0.0  # A positive result under this, in the first column, is a failure.


UNWEIGHTED = Weights(None, None)


@kernel
def add_repeats(
    entries: NDArray[np.int64],
    order: NDArray[np.int64],
    weights: Floats,
    merged: Floats,
    row_sums: NDArray[np.float64],
) -> None:
    """Fill `merged` with the weight of each distinct entry, and add those to `row_sums`.

    `entries` are sorted, and entry i weighs `weights[order[i]]`. The order of an entry's repeats
    changes no bit, as they are summed exactly in bands of size, and the bands from the least up.
    """
    bits, bands = weights.view(np.int32), np.empty(BANDS, np.float64)
    start = nnz = 0
    while start < len(entries):
        stop = start + 1
        while stop < len(entries) and entries[stop] == entries[start]:
            stop += 1
        total = 0.0
        if stop - start <= 2:  # These have only one sum.
            for repeat in range(start, stop):
                total += weights[order[repeat]]
        else:
            bands[:] = 0
            for repeat in range(start, stop):
                bands[bits[order[repeat]] >> BAND_SHIFT & BANDS - 1] += weights[order[repeat]]
            total = bands.sum()
        merged[nnz] = total
        row_sums[entries[start] >> COLUMN_BITS] += merged[nnz]
        start, nnz = stop, nnz + 1


@kernel
def scale_entries(indptr: NDArray[np.int64], factors: Floats, weights: Floats) -> None:
    """Multiply each row's weights by its factor."""
    for row, factor in enumerate(factors):
        if factor != 1:
            for entry in range(indptr[row], indptr[row + 1]):
                weights[np.uint64(entry)] *= factor


def emit_weighted(
    context: Any, builder: Any, weights_type: Any, weights: Any, entry: Any, vector: Any
) -> Any:
    """`vector` times `weights[entry]`, or as it is if `weights` is None.

    The product is never fused with the sum that follows, so every processor gives the same bits.
    """
    if weights_type == types.none:
        return vector
    array, i32 = context.make_array(weights_type)(context, builder, weights), ir.IntType(32)
    weight, blank = builder.load(builder.gep(array.data, [entry])), vector.type(None)
    first = builder.insert_element(blank, weight, i32(0))
    spread = builder.shuffle_vector(first, blank, ir.VectorType(i32, vector.type.count)(None))
    return builder.fmul(vector, spread)
