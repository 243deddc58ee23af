"""Each node's totals of the values on its edges."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels import kernel
from pipeline.kernels.prefetch import prefetch

# A node's totals. KNOWN counts the rows whose value is not missing.
ROWS, KNOWN, SUM, LEAST, LARGEST = range(5)
NO_TOTALS = (0.0, 0.0, 0.0, np.inf, -np.inf)
EDGES_AHEAD = 16


@kernel
def add_to_totals(
    nodes: NDArray[Any], values: NDArray[np.float64], totals: NDArray[np.float64]
) -> None:
    flat = totals.reshape(-1)
    for edge in range(len(nodes)):
        upcoming = np.int64(nodes[min(edge + EDGES_AHEAD, len(nodes) - 1)]) * totals.shape[1]
        prefetch(flat, upcoming)
        prefetch(flat, upcoming + LARGEST)
        node, value = nodes[edge], values[edge]
        totals[node, ROWS] += 1
        if not np.isnan(value):
            totals[node, KNOWN] += 1
            totals[node, SUM] += value
            totals[node, LEAST] = min(totals[node, LEAST], value)
            totals[node, LARGEST] = max(totals[node, LARGEST], value)
