"""The edges and the features of coarse nodes."""

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels import kernel
from pipeline.kernels.csr import Indices


@kernel
def mark_joined_parts(
    indptr: NDArray[np.int64],
    indices: Indices,
    first_node: int,
    part: Indices,
    marks: NDArray[np.uint8],
) -> None:
    """Set bit q of row p, in little-endian order, for each edge from part p to a part q > p."""
    for row in range(len(indptr) - 1):
        node_part = part[first_node + row]
        for neighbour in indices[indptr[row] : indptr[row + 1]]:
            other_part = part[np.uint64(neighbour)]
            marks[node_part, other_part >> 3] |= (other_part > node_part) << (other_part & 7)


@kernel
def add_by_part(features: NDArray[np.float32], part: Indices, sums: NDArray[np.float64]) -> None:
    for row in range(len(features)):
        for column in range(features.shape[1]):
            sums[part[row], column] += features[row, column]
