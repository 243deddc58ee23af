"""From blocks of edges to blocks of CSR rows.

Between the two, an entry is one integer, `local_row << COLUMN_BITS | column`. Sorting these orders
a block by row and column at once, and NumPy's vectorised sort does that faster than a kernel can.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels import kernel

COLUMN_BITS = 36
MAX_NODES = 1 << COLUMN_BITS
MAX_BLOCK_ROWS = 1 << 63 - COLUMN_BITS

Indices = NDArray[np.signedinteger[Any]]


@kernel
def count_entries(
    edges: Indices, out: bool, into: bool, bin_bits: int, counts: NDArray[np.int64]
) -> None:
    """Add to `counts` the entries that fall in each bin of 2^bin_bits rows.

    edges: (edges, 2). With `out` an edge is an entry in its source's row, and with `into` in its
    target's. Self loops make no entry.
    """
    for edge in range(len(edges)):
        source, target = edges[edge, 0], edges[edge, 1]
        if source != target:
            counts[source >> bin_bits] += out
            counts[target >> bin_bits] += into


@kernel
def count_ends(edges: Indices, counts: NDArray[np.int64]) -> None:
    """Add to each node's row of `counts` the edges that come in to it, and those that go out."""
    for edge in range(len(edges)):
        counts[edges[edge, 1], 0] += 1
        counts[edges[edge, 0], 1] += 1


@kernel
def scatter_entries(
    edges: Indices,
    out: bool,
    into: bool,
    bin_bits: int,
    block_of_bin: NDArray[np.int32],
    block_starts: NDArray[np.int64],
    advances: NDArray[np.bool_],
    cursors: NDArray[np.int64],
    entries: NDArray[np.int64],
    weights: tuple[NDArray[np.float32], NDArray[np.float32]] | None,
) -> None:
    """Write each entry at its row block's cursor, and advance the cursor if it `advances`.

    weights: those of the edges, and room for those of the entries.
    """
    for edge in range(len(edges)):
        source, target = edges[edge, 0], edges[edge, 1]
        if source == target:
            continue
        for is_entry, row, column in ((out, source, target), (into, target, source)):
            if is_entry:
                block = block_of_bin[row >> bin_bits]
                entries[cursors[block]] = (row - block_starts[block]) << COLUMN_BITS | column
                if weights is not None:
                    weights[1][cursors[block]] = weights[0][edge]
                cursors[block] += advances[block]


@kernel
def compress_entries(
    entries: NDArray[np.int64], indptr: NDArray[np.int64], indices: Indices
) -> None:
    """Fill a block's CSR from its sorted entries, without repeats. `indptr` starts as zeros."""
    nnz, previous = 0, -1
    for entry in entries:
        if entry != previous:
            previous = entry
            indices[nnz] = entry & (MAX_NODES - 1)
            nnz += 1
            indptr[(entry >> COLUMN_BITS) + 1] = nnz
    for row in range(1, len(indptr)):
        indptr[row] = max(indptr[row], indptr[row - 1])


@kernel
def keep_rows(indptr: NDArray[np.int64], indices: Indices, rows: Indices) -> int:
    """Make these rows, which ascend, the first of the CSR. Returns how many entries they have."""
    kept = 0
    for place, row in enumerate(rows):
        start, stop = indptr[row], indptr[row + 1]
        indptr[place] = kept
        if start != kept:
            for entry in range(stop - start):
                indices[np.uint64(kept + entry)] = indices[np.uint64(start + entry)]
        kept += stop - start
    indptr[len(rows)] = kept
    return kept


@kernel
def mark_neighbours(
    indptr: NDArray[np.int64], indices: Indices, rows: Indices, marks: NDArray[np.uint8]
) -> None:
    """Set the bit of each neighbour of `rows`, in little-endian bit order."""
    for row in rows:
        for node in indices[indptr[row] : indptr[row + 1]]:
            marks[node >> 3] |= 1 << (node & 7)


@kernel
def deepen(marks: NDArray[np.uint8], step: int, depths: NDArray[np.uint8]) -> None:
    """Each marked node is at most so many steps from a target."""
    for node in range(len(depths)):
        is_marked = marks[node >> 3] >> (node & 7) & 1
        depths[node] = min(depths[node], step if is_marked else depths[node])
