"""The edges and the features of coarse nodes."""

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels import kernel
from pipeline.kernels.csr import Indices
from pipeline.kernels.labels import AHEAD
from pipeline.kernels.prefetch import prefetch


@kernel
def mark_joined_parts(
    indptr: NDArray[np.int64],
    indices: Indices,
    first_node: int,
    part: Indices,
    marks: NDArray[np.uint8],
) -> None:
    """Set bit q of row p, in little-endian order, for each edge between parts p and q > p.

    The graph must be undirected: an edge is seen only from its later end. It
    stops once every pair is marked, which on a large graph with few parts is almost at once.
    """
    parts, last_entry = len(marks), len(indices) - 1
    first, second = 0, 1  # All pairs before this one are marked.
    for row in range(len(indptr) - 1):
        while second < parts and marks[first, second >> 3] >> (second & 7) & 1:
            first, second = (first, second + 1) if second + 1 < parts else (first + 1, first + 2)
        if second >= parts:
            return
        node = first_node + row
        node_part = part[node]
        for entry in range(indptr[row], indptr[row + 1]):
            prefetch(part, min(indices[np.uint64(min(entry + AHEAD, last_entry))], node))
            if indices[np.uint64(entry)] < node:
                other_part = part[np.uint64(indices[np.uint64(entry)])]
                low, high = min(node_part, other_part), max(node_part, other_part)
                marks[np.uint64(low), np.uint64(high >> 3)] |= (low < high) << (high & 7)


@kernel
def add_by_part(features: NDArray[np.float32], part: Indices, sums: NDArray[np.float64]) -> None:
    for row in range(len(features)):
        for column in range(features.shape[1]):
            sums[part[row], column] += features[row, column]
