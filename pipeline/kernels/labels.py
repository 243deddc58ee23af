"""Operations on an array that gives each node a label."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels import kernel
from pipeline.kernels.csr import Indices
from pipeline.kernels.prefetch import prefetch

Labels = NDArray[np.integer[Any]]
EMPTY = -1
# How far ahead a random read is announced. On a large graph, nearly all of them miss every cache.
AHEAD = 48


@kernel
def count_sizes(labels: Labels, sizes: Indices) -> None:
    """`np.bincount`, without its copies in int64."""
    for node in range(len(labels)):
        prefetch(sizes, labels[min(node + AHEAD, len(labels) - 1)])
        sizes[np.uint64(labels[node])] += 1


@kernel
def relabel(labels: Labels, new_labels: Labels, out: Labels) -> None:
    """out = new_labels[labels]. `out` may be `labels`."""
    for node in range(len(labels)):
        prefetch(new_labels, labels[min(node + AHEAD, len(labels) - 1)])
        out[node] = new_labels[np.uint64(labels[node])]


@kernel
def replace_by_rank(keys: Indices) -> None:
    """The largest key becomes 0, and equal keys keep their order. None may be negative."""
    next_rank = np.zeros(keys.max() + 1, keys.dtype)
    for key in keys:
        next_rank[np.uint64(key)] += 1
    ranked = 0
    for key in range(len(next_rank) - 1, -1, -1):
        next_rank[key], ranked = ranked, ranked + next_rank[key]
    for place in range(len(keys)):
        bucket = np.uint64(keys[place])
        keys[place] = next_rank[bucket]
        next_rank[bucket] += 1


@kernel
def root_of(parents: Indices, member: int) -> int:
    """In a forest of sets, whose paths it shortens."""
    while parents[member] != member:
        parents[member] = parents[parents[member]]
        member = parents[member]
    return member


@kernel
def label_components(indptr: NDArray[np.int64], indices: Indices) -> Indices:
    """Each node's label is the first node of its connected component."""
    parents = np.arange(len(indptr) - 1)
    for node in range(len(parents)):
        for neighbour in indices[indptr[node] : indptr[node + 1]]:
            root, other = root_of(parents, node), root_of(parents, int(neighbour))
            parents[max(root, other)] = min(root, other)
    for node in range(len(parents)):
        parents[node] = parents[parents[node]]
    return parents
