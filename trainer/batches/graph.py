"""A subgraphs bundle's graph, with its coarse nodes, and the subgraphs that it induces."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.bundle import Bundle

Nodes = NDArray[np.int64]

# Neighbours are read so many at a time, even within one row, so a hub costs time and not memory.
PIECE_ENTRIES = 1 << 19
MAX_FILTER_SIZE = 1 << 23


class Adjacency(NamedTuple):
    """S = D^-1/2 (A + I) D^-1/2 of a subgraph, by that subgraph's degrees, as a CSR."""

    indptr: Tensor
    indices: Tensor
    weights: Tensor


class Graph:
    """Nodes 0 to n - 1 are real. Node n + c is the coarse node of part c."""

    def __init__(self, bundle: Bundle) -> None:
        self.indptr, self.indices = bundle.array("indptr"), bundle.array("indices")
        self.part = bundle.array("part")
        self._features = bundle.array("features")
        self._coarse_features = bundle.array("coarse_features")
        smaller, larger = bundle.array("coarse_edges").T  # The pairs are sorted.
        parts = np.arange(len(self._coarse_features) + 1, dtype=smaller.dtype)
        self._coarse_csr = np.searchsorted(smaller, parts), larger
        self.num_nodes = len(self.part)
        self.coarse_nodes = self.num_nodes + np.arange(len(self._coarse_features))

    def count_real(self, nodes: Nodes) -> int:
        return int(np.searchsorted(nodes, self.num_nodes))

    def features(self, nodes: Nodes) -> Tensor:
        """`nodes` is sorted and has no repeats, here and below."""
        real, out = self.count_real(nodes), np.empty((len(nodes), self._features.shape[1]), "f4")
        # With mode="raise", take goes through a buffer of the same size.
        self._features.take(nodes[:real], axis=0, out=out[:real], mode="clip")
        out[real:] = self._coarse_features[nodes[real:] - self.num_nodes]
        return torch.from_numpy(out)

    def adjacency(self, nodes: Nodes) -> Adjacency:
        real = self.count_real(nodes)
        edges = [
            *_edges_among(self.indptr, self.indices, nodes[:real]),
            (np.arange(len(nodes)),) * 2,
        ]
        if real < len(nodes):
            parts = nodes[real:] - self.num_nodes
            local_of_part = np.full(len(self.coarse_nodes), -1)
            local_of_part[parts] = np.arange(real, len(nodes))
            own_coarse = local_of_part[self.part[nodes[:real]]]
            members = np.flatnonzero(own_coarse >= 0)
            one_way = [(members, own_coarse[members])]
            one_way += [(real + a, real + b) for a, b in _edges_among(*self._coarse_csr, parts)]
            edges += [*one_way, *((second, first) for first, second in one_way)]
        rows, columns = (np.concatenate(side) for side in zip(*edges, strict=True))
        order = np.argsort(rows, kind="stable")  # Mostly a merge of runs that are in order.
        degrees = np.bincount(rows, minlength=len(nodes))
        scale, columns = (degrees**-0.5).astype(np.float32), columns[order]
        indptr = np.concatenate([[0], degrees.cumsum()])
        weights = scale.repeat(degrees) * scale[columns]
        return Adjacency(*map(torch.from_numpy, (indptr, columns, weights)))


def _edges_among(
    indptr: NDArray[Any], indices: NDArray[Any], nodes: Nodes
) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """The CSR's entries between these nodes, as rows and columns that index `nodes`."""
    # Most neighbours are outside the batch. A table of the nodes' low bits rejects nearly all
    # of those with one lookup, and its size does not grow with the graph.
    size = min(1 << len(indptr).bit_length(), MAX_FILTER_SIZE)
    local = np.full(size, -1, np.int32)
    local[nodes & (size - 1)] = np.arange(len(nodes))
    starts = indptr[nodes]
    offsets = np.concatenate([[0], (indptr[nodes + 1] - starts).cumsum()])
    for start in range(0, offsets[-1], PIECE_ENTRIES):
        stop = min(start + PIECE_ENTRIES, offsets[-1])
        first, last = np.searchsorted(offsets, [start, stop - 1], side="right") - 1
        counts = np.diff(offsets[first : last + 2].clip(start, stop))
        rows = np.arange(first, last + 1).repeat(counts)
        shifts = (starts[first : last + 1] - offsets[first : last + 1]).repeat(counts)
        neighbours = indices[np.arange(start, stop) + shifts]
        columns = local[neighbours & (size - 1)]
        maybe = np.flatnonzero(columns >= 0)
        rows, neighbours, columns = rows[maybe], neighbours[maybe], columns[maybe]
        clash = np.flatnonzero(nodes[columns] != neighbours)
        columns[clash] = np.searchsorted(nodes, neighbours[clash]).clip(max=len(nodes) - 1)
        inside = nodes[columns] == neighbours
        yield rows[inside], columns[inside]
