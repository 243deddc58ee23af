"""Batches of induced subgraphs, each built while the model works on the one before.

`Graph` is written to the array API standard. So the same code runs on the mapped files, with NumPy,
and on a copy of them on the device, with torch.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from array_api_compat import array_namespace, device
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from hopmill.bundle import Bundle
from trainer.data.batches import Batch, Prepare, prefetch, upload
from trainer.data.rows import Rows, even_batches
from trainer.devices import Loading, should_keep

Array = Any  # NumPy's or torch's.

# Neighbours are read so many at a time, even within one row, so a hub costs time and not memory.
PIECE_ENTRIES = 1 << 19
DEVICE_PIECE_ENTRIES = 1 << 23  # There each piece waits for the device several times.
MAX_FILTER_SIZE = 1 << 23
FILES = ("indptr", "indices", "part", "features", "coarse_features", "coarse_edges")
Nodes = NDArray[np.int64]
Samples = Iterator[tuple[Rows, Nodes]]  # Target rows, and nodes in any order, with repeats.


class Adjacency(NamedTuple):
    """S = D^-1/2 (A + I) D^-1/2 of a subgraph, by that subgraph's degrees, as a CSR."""

    indptr: Tensor
    indices: Tensor
    weights: Tensor


def graph_bytes(bundle: Bundle) -> int:
    return sum(bundle.array(name).nbytes for name in FILES)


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
        self._coarse_csr = place(np.searchsorted(smaller, parts)), place(larger)
        self._xp, self._device = array_namespace(self._part), device(self._part)
        self._piece_entries = PIECE_ENTRIES if on_device is None else DEVICE_PIECE_ENTRIES

    def subgraph(self, targets: Array, others: Array) -> tuple[Tensor, ...]:
        """The features, which nodes are coarse, the targets' places, and the adjacency."""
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

    def _adjacency(self, real: Array, parts: Array) -> tuple[Array, Array, Array]:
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
        rows, columns = rows[order], columns[order]
        indptr = xp.searchsorted(rows, self._range(0, count + 1))
        scale = xp.astype(xp.astype(xp.diff(indptr), xp.float64) ** -0.5, xp.float32)
        return indptr, columns, scale[rows] * scale[columns]

    def _edges_among(
        self, indptr: Array, indices: Array, nodes: Array
    ) -> Iterator[tuple[Array, Array]]:
        """The CSR's entries between these sorted nodes, as rows and columns that index them."""
        # Most neighbours are outside the batch. A table of the nodes' low bits rejects nearly all
        # of those with one lookup, and its size does not grow with the graph.
        xp, size = self._xp, min(1 << len(indptr).bit_length(), MAX_FILTER_SIZE)
        local = xp.full(size, -1, dtype=xp.int32, device=self._device)
        local[nodes & (size - 1)] = xp.astype(self._range(0, len(nodes)), xp.int32)
        starts = indptr[nodes]
        offsets = xp.cumulative_sum(indptr[nodes + 1] - starts, include_initial=True)
        total = int(offsets[-1])
        for start in range(0, total, self._piece_entries):
            stop = min(start + self._piece_entries, total)
            ends = xp.asarray([start, stop - 1], device=self._device)
            first, last = (xp.searchsorted(offsets, ends, side="right") - 1).tolist()
            counts = xp.diff(offsets[first : last + 2].clip(start, stop))
            rows = xp.repeat(self._range(first, last + 1), counts)
            shifts = xp.repeat(starts[first : last + 1] - offsets[first : last + 1], counts)
            neighbours = indices[self._range(start, stop) + shifts]
            columns = local[neighbours & (size - 1)]
            (maybe,) = xp.nonzero(columns >= 0)
            rows = rows[maybe]
            neighbours, columns = (
                xp.astype(each[maybe], xp.int64) for each in (neighbours, columns)
            )
            (clash,) = xp.nonzero(nodes[columns] != neighbours)
            columns[clash] = xp.searchsorted(nodes, neighbours[clash]).clip(max=len(nodes) - 1)
            inside = nodes[columns] == neighbours
            yield rows[inside], columns[inside]

    def _range(self, start: int, stop: int) -> Array:
        return self._xp.arange(start, stop, device=self._device)


class SubgraphLoader:
    """The host lists a batch's nodes. Their edges and features are found where the graph is."""

    def __init__(
        self,
        bundle: Bundle,
        prepare: Prepare,
        device: torch.device,
        sampler: str,
        fanouts: tuple[int, ...],
        loading: Loading = "auto",
    ) -> None:
        # A CPU has the graph already, and NumPy builds a subgraph faster there than torch does.
        is_host = loading == "auto" and device.type == "cpu"
        is_kept = not is_host and should_keep(graph_bytes(bundle), device, loading)
        self.description = "built on the device" if is_kept else "built from the files"
        self._graph = Graph(bundle, device if is_kept else None)
        self._sample = getattr(Samplers(bundle, fanouts), sampler)
        self._prepare, self._device, self._threads = prepare, device, int(loading != "foreground")
        self._node_index, self._labels = bundle.array("node_index"), bundle.array("labels")

    def __call__(
        self, rows: Rows, batch_size: int, rng: np.random.Generator | None = None
    ) -> Iterator[Batch]:
        samples = self._sample(rows, batch_size, rng)
        for batch in prefetch(samples, self._build, self._device, self._threads):
            yield batch._replace(tensors=self._prepare(*batch.tensors))

    def _build(self, sample: tuple[Rows, Nodes]) -> Batch:
        rows, others = sample
        tensors = self._graph.subgraph(self._node_index[rows], others)
        return Batch(rows, tensors, torch.from_numpy(self._labels[rows]))


class Samplers:
    """A method for each value of the setting `sampler`. Node n + c is the coarse node of part c."""

    def __init__(self, bundle: Bundle, fanouts: tuple[int, ...]) -> None:
        self._bundle, self._fanouts = bundle, fanouts
        self._indptr, self._indices = bundle.array("indptr"), bundle.array("indices")
        self._part, self._node_index = bundle.array("part"), bundle.array("node_index")
        self._coarse_nodes = len(self._part) + np.arange(len(bundle.array("coarse_features")))

    def ppr(self, rows: Rows, batch_size: int, rng: Generator | None) -> Samples:
        """The targets' stored lists."""
        lists = self._bundle.array("ppr_nodes")
        for chosen in even_batches(rows, batch_size, _or_fixed(rng)):
            nodes = lists[chosen].ravel()
            yield chosen, nodes[nodes >= 0]

    def cluster(self, rows: Rows, batch_size: int, rng: Generator | None) -> Samples:
        """Whole parts, as in Cluster-GCN, and all the coarse nodes.

        Parts are added until the batch has its targets, or as many nodes as their lists could hold.
        It holds at least one part, however large.
        """
        most_nodes = batch_size * self._bundle.manifest.settings["ppr.top_k"]
        row_parts = self._part[self._node_index[rows]]
        sizes = np.zeros(self._part.max() + 1, np.int64)
        np.add.at(sizes, self._part, 1)
        targets = np.bincount(row_parts, minlength=len(sizes))
        waiting = _or_fixed(rng).permutation(len(sizes))
        while len(waiting):
            fits = (targets[waiting].cumsum() <= batch_size) & (
                sizes[waiting].cumsum() <= most_nodes
            )
            parts, waiting = np.split(waiting, [max(fits.sum(), 1)])
            is_chosen = np.isin(np.arange(len(sizes)), parts)
            if len(chosen := rows[is_chosen[row_parts]]):
                members = np.flatnonzero(is_chosen[self._part])
                yield chosen, np.concatenate([members, self._coarse_nodes])

    def neighbor(self, rows: Rows, batch_size: int, rng: Generator | None) -> Samples:
        """A few neighbours of each node, hop by hop as in GraphSAGE, and their coarse nodes."""
        draws = _or_fixed(rng)
        for chosen in even_batches(rows, batch_size, _or_fixed(rng)):
            nodes = frontier = self._node_index[chosen]
            for fanout in self._fanouts:
                starts = self._indptr[frontier, None]
                degrees = self._indptr[frontier + 1, None] - starts
                # Evenly spaced from a random start: no repeats, and each is equally likely.
                taken = np.minimum(degrees, fanout)
                picks = np.arange(taken.max(initial=0))
                places = (draws.integers(degrees.clip(1)) + picks * degrees) // taken.clip(1)
                frontier = np.setdiff1d(self._indices[(starts + places)[picks < taken]], nodes)
                nodes = np.concatenate([nodes, frontier])
            if len(self._coarse_nodes):
                nodes = np.concatenate([nodes, self._coarse_nodes[self._part[nodes]]])
            yield chosen, nodes

    def full(self, rows: Rows, batch_size: int, rng: Generator | None) -> Samples:
        """The whole graph as one batch, as earlier implicit networks train."""
        yield rows, np.arange(len(self._part) + len(self._coarse_nodes))


def _or_fixed(rng: Generator | None) -> Generator:
    """Scoring has no generator, but its targets too are shuffled, the same way every time.

    A node's output depends on the others in its batch, and a file is often sorted by label. In the
    file's order, a node would be batched with its own class, and the score would be too high.
    """
    return rng or np.random.default_rng(0)
