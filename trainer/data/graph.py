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
# A larger batch is padded to one of at most 32 sizes for each doubling. oneDNN compiles and keeps
# code for every size that it meets, which would otherwise come to gigabytes.
PADDED_FROM, LEAST_STEP, SIZE_BITS = 256, 64, 6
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
        """The features, which nodes are coarse, the targets' places, and the CSR of A + I.

        Its real nodes come first, then the coarse ones, then any padding, which has no edges.
        """
        xp = self._xp
        both = xp.asarray(np.concatenate([targets, others]), device=self._device)
        nodes = xp.sort(both, stable=False)
        nodes = xp.concat([nodes[:1], nodes[1:][nodes[1:] > nodes[:-1]]])
        is_real = nodes < len(self._part)
        real, parts = nodes[is_real], nodes[~is_real] - len(self._part)
        # Most of a node's neighbours are in its part, so in this order they are in the cache.
        by_part = xp.argsort(self._part[real], stable=True)
        places = xp.argsort(by_part)[xp.searchsorted(real, both[: len(targets)])]
        real, every = real[by_part], self._range(0, count := _padded(len(nodes)))
        is_coarse = (every >= len(real)) & (every < len(nodes))
        features, csr = self._features_of(real, parts, count), self._adjacency(real, parts, count)
        return tuple(map(torch.as_tensor, (features, is_coarse, places, *csr)))

    def _features_of(self, real: Array, parts: Array, count: int) -> Array:
        # The other nodes take some real row first, so that the rest is gathered in its final place.
        xp = self._xp
        others = xp.zeros(count - len(real), dtype=real.dtype, device=self._device)
        features = xp.take(self._features, xp.concat([real, others]), axis=0)
        features[len(real) : len(real) + len(parts)] = self._coarse_features[parts]
        return features

    def _adjacency(self, real: Array, parts: Array, count: int) -> tuple[Array, Array]:
        xp, first_coarse = self._xp, len(real)
        # Each edge is read only from its end with the smaller number.
        indptr, indices = self._csr
        stops = indptr[real + 1]
        starts = self._first_above(real, indices, indptr[real], stops)
        edges = [*self._edges_among(real, len(self._part), indices, starts, stops)]
        if len(parts):
            local_of_part = xp.full(len(self._coarse_features), -1, device=self._device)
            local_of_part[parts] = self._range(first_coarse, first_coarse + len(parts))
            coarse_of_node = local_of_part[self._part[real]]
            (members,) = xp.nonzero(coarse_of_node >= 0)
            indptr, indices = self._coarse_csr
            rows = indices, indptr[parts], indptr[parts + 1]
            among_parts = self._edges_among(parts, len(self._coarse_features), *rows)
            edges += [(members, coarse_of_node[members])]
            edges += [(first_coarse + a, first_coarse + b) for a, b in among_parts]
        entries = [*edges, *((b, a) for a, b in edges), (self._range(0, count),) * 2]
        keys = xp.sort(xp.concat([rows << 32 | columns for rows, columns in entries]), stable=False)
        return xp.searchsorted(keys, self._range(0, count + 1) << 32), keys & 0xFFFFFFFF

    def _first_above(self, limits: Array, indices: Array, low: Array, high: Array) -> Array:
        """A binary search of each indices[low:high], all at once."""
        xp = self._xp
        for _ in range(int(xp.max(high - low)).bit_length()):
            middle = (low + high) >> 1
            is_before = (middle < high) & (indices[middle.clip(max=len(indices) - 1)] <= limits)
            low, high = xp.where(is_before, middle + 1, low), xp.where(is_before, high, middle)
        return low

    def _edges_among(
        self, nodes: Array, num_nodes: int, indices: Array, starts: Array, stops: Array
    ) -> Iterator[tuple[Array, Array]]:
        """From each of these nodes to any of them in its indices[start:stop], as their places."""
        # Most neighbours are outside the batch. A table of the nodes' low bits rejects nearly all
        # of those with one lookup, and its size does not grow with the graph.
        xp, size = self._xp, min(1 << num_nodes.bit_length(), MAX_FILTER_SIZE)
        is_listed = xp.zeros(size, dtype=xp.bool, device=self._device)
        local = xp.empty(size, dtype=xp.int32, device=self._device)
        is_listed[nodes & (size - 1)] = True
        local[nodes & (size - 1)] = xp.astype(self._range(0, len(nodes)), xp.int32)
        ascending = nodes[order := xp.argsort(nodes, stable=False)]
        for rows, bounds, neighbours in self._neighbours(indices, starts, stops):
            slots = neighbours if size >= num_nodes else neighbours & (size - 1)
            (maybe,) = xp.nonzero(xp.take(is_listed, slots))
            rows = xp.repeat(rows, xp.diff(xp.searchsorted(maybe, bounds)))
            columns = xp.astype(xp.take(local, xp.take(slots, maybe)), xp.int64)
            if size < num_nodes:  # Other nodes share those bits.
                found = xp.astype(neighbours[maybe], xp.int64)
                (clash,) = xp.nonzero(nodes[columns] != found)
                ranks = xp.searchsorted(ascending, found[clash]).clip(max=len(nodes) - 1)
                columns[clash] = order[ranks]
                inside = nodes[columns] == found
                rows, columns = rows[inside], columns[inside]
            yield rows, columns

    def _neighbours(
        self, indices: Array, starts: Array, stops: Array
    ) -> Iterator[tuple[Array, Array, Array]]:
        """In pieces, each a CSR: which of these rows it has, its indptr, and its indices."""
        xp = self._xp
        offsets = xp.cumulative_sum(stops - starts, include_initial=True)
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


def _padded(count: int) -> int:
    step = 1 if count < PADDED_FROM else max(1 << count.bit_length() >> SIZE_BITS, LEAST_STEP)
    return -(-count // step) * step
