"""The weights of a CSR's entries: how they are sorted, added up, and given to a hop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from pipeline.kernels import inlined, kernel
from pipeline.kernels.csr import COLUMN_BITS, MAX_NODES

Floats = NDArray[np.float32]
DIGIT_BITS = 11  # A pass of the sort writes at 2^11 places, whose cache lines all stay in cache.
# The 6 leading bits of a float32's exponent. Values that share them are whole multiples of one
# number, and under 2^27 times it, so that 2^26 of them add up in float64 with no rounding.
BAND_SHIFT, BANDS = 25, 64


class Weights(NamedTuple):
    """Of some rows. Numba compiles a kernel anew for None, and leaves the products out."""

    entries: Floats | None
    loops: Floats | None  # Of each row's self loop.
    least_result: float = 0.0  # A positive result under this, in the first column, is a failure.


UNWEIGHTED = Weights(None, None)


@inlined
def _digit(entry: int, column_bits: int, shift: int) -> np.uint64:
    """Of the row and the column together, without the zeros between them."""
    packed = entry >> COLUMN_BITS << column_bits | entry & MAX_NODES - 1
    return np.uint64(packed >> shift & (1 << DIGIT_BITS) - 1)


@kernel
def sort_by_digit(
    entries: NDArray[np.int64],
    weights: Floats,
    column_bits: int,
    shift: int,
    sorted_entries: NDArray[np.int64],
    sorted_weights: Floats,
) -> None:
    """One pass of a radix sort. NumPy can move the weights too only by its far slower argsort."""
    counts = np.zeros(1 << DIGIT_BITS, np.int64)
    for entry in entries:
        counts[_digit(entry, column_bits, shift)] += 1
    cursors = counts.cumsum() - counts
    for at, entry in enumerate(entries):
        digit = _digit(entry, column_bits, shift)
        place = np.uint64(cursors[digit])
        sorted_entries[place], sorted_weights[place] = entry, weights[at]
        cursors[digit] += 1


@kernel
def add_repeats(entries: NDArray[np.int64], weights: Floats, row_sums: NDArray[np.float64]) -> None:
    """Make the distinct entries' weights the first of `weights`, and add those to `row_sums`.

    `entries` are sorted. The order of an entry's repeats changes no bit, as they are summed exactly
    in bands of size, and the bands from the least up.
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
                total += weights[repeat]
        else:
            bands[:] = 0
            for repeat in range(start, stop):
                bands[bits[repeat] >> BAND_SHIFT & BANDS - 1] += weights[repeat]
            total = bands.sum()
        weights[nnz] = total
        row_sums[entries[start] >> COLUMN_BITS] += weights[nnz]
        start, nnz = stop, nnz + 1


@kernel
def scale_entries(indptr: NDArray[np.int64], factors: Floats, weights: Floats) -> None:
    """Multiply each row's weights by its factor."""
    for row, factor in enumerate(factors):
        if factor != 1:
            for entry in range(indptr[row], indptr[row + 1]):
                weights[np.uint64(entry)] *= factor


def emit_weight(
    context: Any, builder: Any, weights_type: Any, weights: Any, entry: Any
) -> Callable[[Any], Any]:
    """Loads `weights[entry]`, and returns what multiplies a vector by it. None is all ones.

    The product is never fused with the sum that follows, so every processor gives the same bits.
    """
    if weights_type == types.none:
        return lambda vector: vector
    array, i32 = context.make_array(weights_type)(context, builder, weights), ir.IntType(32)
    weight = builder.load(builder.gep(array.data, [entry]))

    def weigh(vector: Any) -> Any:
        blank, all_first = vector.type(None), ir.VectorType(i32, vector.type.count)(None)
        first = builder.insert_element(blank, weight, i32(0))
        return builder.fmul(vector, builder.shuffle_vector(first, blank, all_first))

    return weigh
