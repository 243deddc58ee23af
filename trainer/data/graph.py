"""A subgraphs bundle's graph, with its coarse nodes, and the subgraphs that it induces.

It is written to the array API standard. So the same code runs on the mapped files, with NumPy, and
on a copy of them on the device, with torch.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from array_api_compat import array_namespace, device
from torch import Tensor

from hopmill.bundle import Bundle
from trainer.data.batches import upload

Array = Any  # NumPy's or torch's.

# Neighbours are read so many at a time, even within one row, so a hub costs time and not memory.
PIECE_ENTRIES = 1 << 17  # A piece's arrays stay in the cache.
DEVICE_PIECE_ENTRIES = 1 << 23  # There each piece waits for the device several times.
MAX_FILTER_SIZE = 1 << 23
FILES = ("indptr", "indices", "part", "features", "coarse_features", "coarse_edges")


class Graph:
    """Nodes 0 to n - 1 are real. Node n + c is the coarse node of part c."""

    def __init__(self, bundle: Bundle, on_device: torch.device | None = None) -> None:
        def place(array: Array) -> Array:
            return array if on_device is None else upload(array, on_device)

        self._csr = place(bundle.array("indptr")), place(bundle.array("indices"))
        self._part, self._features = place(bundle.array("part")), place(bundle.array("features"))
        self._coarse_features = place(bundle.array("coarse_features"))
        smaller, larger = bundle.array("coarse_edges").T  # The pairs are sorted.
        parts = np.arange(len(self._coarse_features) + 1, dtype=smaller.dtype)
        larger = np.ascontiguousarray(larger)  # Or `take` would copy it whole, for every piece.
        self._coarse_csr = place(np.searchsorted(smaller, parts)), place(larger)
        self._xp, self._device = array_namespace(self._part), device(self._part)
        self._piece_entries = PIECE_ENTRIES if on_device is None else DEVICE_PIECE_ENTRIES

    def subgraph(self, targets: Array, others: Array) -> tuple[Tensor, ...]:
        """The features, which nodes are coarse, the targets' places, and the CSR of A + I."""
        xp = self._xp
        both = xp.asarray(np.concatenate([targets, others]), device=self._device)
        nodes = xp.sort(both, stable=False)
        nodes = xp.concat([nodes[:1], nodes[1:][nodes[1:] > nodes[:-1]]])
        is_coarse, places = nodes >= len(self._part), xp.searchsorted(nodes, both[: len(targets)])
        real, parts = nodes[~is_coarse], nodes[is_coarse] - len(self._part)
        arrays = self._features_of(real, parts), is_coarse, places, *self._adjacency(real, parts)
        return tuple(map(torch.as_tensor, arrays))

    def _features_of(self, real: Array, parts: Array) -> Array:
        # Coarse nodes take some real row first, so that the rest is gathered in its final place.
        xp = self._xp
        features = xp.take(self._features, xp.concat([real, xp.zeros_like(parts)]), axis=0)
        features[len(real) :] = self._coarse_features[parts]
        return features

    def _adjacency(self, real: Array, parts: Array) -> tuple[Array, Array]:
        xp, first_coarse, count = self._xp, len(real), len(real) + len(parts)
        edges = [*self._edges_among(*self._csr, real), (self._range(0, count),) * 2]
        if len(parts):
            local_of_part = xp.full(len(self._coarse_features), -1, device=self._device)
            local_of_part[parts] = self._range(first_coarse, count)
            coarse_of_node = local_of_part[self._part[real]]
            (members,) = xp.nonzero(coarse_of_node >= 0)
            among_parts = self._edges_among(*self._coarse_csr, parts)
            one_way = [(members, coarse_of_node[members])]
            one_way += [(first_coarse + a, first_coarse + b) for a, b in among_parts]
            edges += [*one_way, *((second, first) for first, second in one_way)]
        rows, columns = (xp.concat(side) for side in zip(*edges, strict=True))
        order = xp.argsort(rows, stable=True)  # Mostly a merge of runs that are in order.
        return xp.searchsorted(rows[order], self._range(0, count + 1)), columns[order]

    def _edges_among(
        self, indptr: Array, indices: Array, nodes: Array
    ) -> Iterator[tuple[Array, Array]]:
        """The CSR's entries between these sorted nodes, as rows and columns that index them."""
        # Most neighbours are outside the batch. A table of the nodes' low bits rejects nearly all
        # of those with one lookup, and its size does not grow with the graph.
        xp, size = self._xp, min(1 << len(indptr).bit_length(), MAX_FILTER_SIZE)
        is_listed = xp.zeros(size, dtype=xp.bool, device=self._device)
        local = xp.empty(size, dtype=xp.int32, device=self._device)
        is_listed[nodes & (size - 1)] = True
        local[nodes & (size - 1)] = xp.astype(self._range(0, len(nodes)), xp.int32)
        for rows, bounds, neighbours in self._neighbours(indptr, indices, nodes):
            slots = neighbours if size >= len(indptr) else neighbours & (size - 1)
            (maybe,) = xp.nonzero(xp.take(is_listed, slots))
            rows = xp.repeat(rows, xp.diff(xp.searchsorted(maybe, bounds)))
            columns = xp.astype(xp.take(local, xp.take(slots, maybe)), xp.int64)
            if slots is not neighbours:  # Other nodes share those bits.
                found = xp.astype(neighbours[maybe], xp.int64)
                (clash,) = xp.nonzero(nodes[columns] != found)
                columns[clash] = xp.searchsorted(nodes, found[clash]).clip(max=len(nodes) - 1)
                inside = nodes[columns] == found
                rows, columns = rows[inside], columns[inside]
            yield rows, columns

    def _neighbours(
        self, indptr: Array, indices: Array, nodes: Array
    ) -> Iterator[tuple[Array, Array, Array]]:
        """In pieces, each a CSR: its rows as places in `nodes`, its indptr, and its indices."""
        xp, starts = self._xp, indptr[nodes]
        offsets = xp.cumulative_sum(indptr[nodes + 1] - starts, include_initial=True)
        total, shifts = int(offsets[-1]), starts - offsets[:-1]
        steps = self._range(0, min(self._piece_entries, total))
        for start in range(0, total, self._piece_entries):
            stop = min(start + self._piece_entries, total)
            ends = xp.asarray([start, stop - 1], device=self._device)
            first, last = (xp.searchsorted(offsets, ends, side="right") - 1).tolist()
            bounds = offsets[first : last + 2].clip(start, stop) - start
            places = xp.repeat(shifts[first : last + 1] + start, xp.diff(bounds))
            places += steps[: stop - start]
            yield self._range(first, last + 1), bounds, xp.take(indices, places)

    def _range(self, start: int, stop: int) -> Array:
        return self._xp.arange(start, stop, device=self._device)
