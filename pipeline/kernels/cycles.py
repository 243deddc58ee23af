"""Whether directed edges form a cycle."""

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels import kernel


@kernel
def has_cycle(pairs: NDArray[np.int64], nodes: int) -> bool:
    """Kahn's method: remove the nodes that no edge leads to, until only cycles can be left."""
    # Each node's outgoing edges are a linked list, which ends at -1.
    first, following = np.full(nodes, -1), np.full(len(pairs), -1)
    incoming = np.full(nodes, 0)
    for edge in range(len(pairs)):
        following[edge], first[pairs[edge, 0]] = first[pairs[edge, 0]], edge
        incoming[pairs[edge, 1]] += 1

    queue, queued, removed = np.full(nodes, 0), 0, 0
    for node in range(nodes):
        if not incoming[node]:
            queue[queued] = node
            queued += 1
    while removed < queued:
        edge = first[queue[removed]]
        removed += 1
        while edge >= 0:
            target = pairs[edge, 1]
            incoming[target] -= 1
            if not incoming[target]:
                queue[queued] = target
                queued += 1
            edge = following[edge]
    return removed < nodes
