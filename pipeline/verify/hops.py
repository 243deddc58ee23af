"""Recomputes some rows of a hops bundle, and finds some raw edges in the CSR.

All the columns are checked at once, as a hop of a random mixture of them must be that mixture of
their hops. So memory holds three numbers a node, however many columns there are.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import NO_FOLD, Bundle, Split
from hopmill.label_scale import in_spreads
from pipeline.engine.arrays import StoredArray
from pipeline.sources.base import Table
from pipeline.stages.graph import Graph
from pipeline.stages.stored_csr import StoredCsr

PIECE_ENTRIES = 1 << 20
SAMPLED_EDGE_RUNS, EDGES_PER_RUN = 8, 125
# Times the sum of the terms' sizes. A hop sums runs of 128 in float32, and where the terms are
# equal, as those of a hub's leaves are, all the roundings go the same way.
TOLERANCE_PER_HOP, FLOAT16_TOLERANCE = 8e-6, 1e-3
TINY = 1e-37  # Float32 flushes what is smaller.
BYTES_PER_NODE = 2 * 3 * 8 + 8 + 3

MIXTURE, SIZE, MASS = range(3)
Vectors = NDArray[np.float64]  # (3, nodes)


@dataclass
class Sample:
    """Some rows of a bundle, and their nodes in the graph that they were computed on."""

    bundle: Bundle
    graph: Graph
    rows: NDArray[np.int64]
    nodes: NDArray[np.int64]

    def wrong_hops(self) -> Iterator[tuple[str, int]]:
        """The file and the row of each mismatch."""
        features, rows, weights = self.graph.features, self.rows, _mixture(self.graph.features)
        hops = self._exact_hops(
            _first_vectors(features, weights), self.nodes, self.bundle.manifest.hops
        )
        for hop, exact in enumerate(hops):
            yield from self._mismatches(f"hop_{hop}", hop, rows, weights, exact)
            mass_error = abs(self.bundle.array("hop_mass")[rows, hop] - exact[MASS])
            excess = mass_error - TOLERANCE_PER_HOP * (hop + 1) * exact[MASS]
            yield from (("hop_mass.npy", int(row)) for row in rows[~(excess <= TINY)])

    def wrong_label_hops(self) -> Iterator[tuple[str, int]]:
        """As `wrong_hops`, for the rows of two folds at most: each takes its own passes."""
        bundle, rows, folds = self.bundle, self.rows, self.bundle.array("label_fold")
        columns: int = bundle.array("label_hop_1").shape[1]
        weights = np.random.default_rng(0).uniform(1, 2, columns)
        count, labels = self._setting("label_folds"), bundle.array("labels")
        training = bundle.labelled_rows(Split.TRAIN)
        for fold in {folds[rows].min(), folds[rows].max()} if len(rows) else ():
            known, in_fold = training[folds[training] != fold], folds[rows] == fold
            if bundle.manifest.is_regression:
                centre, spread = bundle.array("label_scale")[rows[in_fold][0]]
                mixed = weights[0] * in_spreads(labels[known], centre, spread)
            elif labels.ndim == 1:
                mixed = weights[labels[known]]
            else:
                mixed = sum(weight * labels[known, c] for c, weight in enumerate(weights[:-1]))
            sources = known if self.graph.view.training else bundle.array("node_index")[known]
            scale = 1 if fold == NO_FOLD else count / (count - 1)
            vectors = np.zeros((SIZE + 1, self.graph.nodes))
            vectors[MIXTURE, sources] = scale * (mixed + weights[-1])
            vectors[SIZE, sources] = scale * (abs(mixed) + weights[-1])
            hops = self._exact_hops(vectors, self.nodes[in_fold], bundle.manifest.label_hops)
            del vectors
            for hop, exact in islice(enumerate(hops), 1, None):
                yield from self._mismatches(f"label_hop_{hop}", hop, rows[in_fold], weights, exact)

    def _setting(self, key: str) -> Any:
        return self.bundle.manifest.settings[f"neighbor2seq.{key}"]

    def _exact_hops(self, vectors: Vectors, nodes: NDArray[Any], hops: int) -> Iterator[Vectors]:
        """The nodes' entries, in hop 0 and in so many more."""
        csr = self.graph.csr
        needed_until = _last_hop_needed(csr, nodes, hops)
        degrees = _weighted_degrees(csr)
        yield vectors[:, nodes]
        for hop in range(1, hops + 1):
            vectors = self._step(vectors, degrees, needed_until >= hop)
            yield vectors[:, nodes]

    def _step(self, vectors: Vectors, degrees: NDArray[Any], is_wanted: NDArray[Any]) -> Vectors:
        csr, operator = self.graph.csr, self._setting("operator")
        loops = int(self._setting("self_loops"))

        def divide(values: Vectors, power: float) -> None:
            for block in csr.blocks:
                sums = degrees[csr.rows(block)] + loops
                values[:, csr.rows(block)] /= np.where(sums > 0, sums, np.inf) ** power

        if operator == "symmetric":
            divide(vectors, 0.5)
        summed = vectors * loops
        for rows, columns, weights in _entries(csr, is_wanted):
            starts = np.flatnonzero(np.diff(rows, prepend=-1))
            for total, vector in zip(summed, vectors, strict=True):
                total[rows[starts]] += np.add.reduceat(vector[columns] * weights, starts)
        if operator != "walk":
            divide(summed, 0.5 if operator == "symmetric" else 1)
        return summed

    def _mismatches(
        self, name: str, hop: int, rows: NDArray[Any], weights: NDArray[Any], exact: Vectors
    ) -> Iterator[tuple[str, int]]:
        tolerance = TOLERANCE_PER_HOP * (hop + 1)
        if self._setting("dtype") == "float16":
            tolerance += FLOAT16_TOLERANCE
        stored = self.bundle.hop_reader(name)(rows).astype(np.float64)
        excess = abs(stored @ weights - exact[MIXTURE]) - tolerance * exact[SIZE]
        return ((f"{name}.npy", int(row)) for row in rows[~(excess <= TINY)])


def absent_edges(edges: Table, count: int, csr: StoredCsr) -> Iterator[str]:
    """The places of sampled raw edges that the CSR lacks."""
    runs = 1 if edges.stream(0) else SAMPLED_EDGE_RUNS  # A stream is not read through for this.
    wanted: dict[int, list[tuple[int, int, int]]] = {}
    for start in np.linspace(0, max(count - EDGES_PER_RUN, 0), runs).astype(int).tolist():
        for row, pair in enumerate(edges.read(start, start + EDGES_PER_RUN).tolist(), start):
            ends = {"out": [pair], "in": [pair[::-1]]}.get(csr.direction, [pair, pair[::-1]])
            for node, other in ends if min(pair) >= 0 and max(pair) < csr.row_starts[-1] else []:
                block = int(np.searchsorted(csr.row_starts, node, side="right")) - 1
                wanted.setdefault(block, []).append((row, int(node), int(other)))
    for block, entries in wanted.items():
        indptr, indices = csr.read(block)
        for row, node, other in entries:
            start, stop = indptr[node - csr.row_starts[block] :][:2]
            if node != other and other not in indices[start:stop]:
                yield edges.place(row)


def _entries(csr: StoredCsr, is_wanted: NDArray[np.bool_]) -> Iterator[tuple[NDArray[Any], ...]]:
    """The wanted rows' entries in pieces, as rows, columns and weights."""
    for block in csr.blocks:
        if (wanted := is_wanted[csr.rows(block)]).any():
            indptr, indices = csr.read(block)
            degrees = np.diff(indptr)
            nodes = (np.flatnonzero(wanted) + csr.row_starts[block]).astype(indices.dtype)
            rows, is_kept = nodes.repeat(degrees[wanted]), wanted.repeat(degrees)
            ones = np.broadcast_to(1.0, len(rows))
            weights = csr.weights.read(block)[is_kept] if csr.is_weighted else ones
            entries = rows, indices[is_kept], weights
            for start in range(0, len(rows), PIECE_ENTRIES):
                yield tuple(each[start:][:PIECE_ENTRIES] for each in entries)


def _weighted_degrees(csr: StoredCsr) -> NDArray[np.float64]:
    """From the entries, so that csr's own sums are checked too."""
    if not csr.is_weighted:
        return np.concatenate([csr.degrees(block) for block in csr.blocks], dtype=np.float64)
    degrees = np.zeros(csr.row_starts[-1])
    for rows, _, weights in _entries(csr, np.ones(len(degrees), bool)):
        degrees[rows[0] : rows[-1] + 1] += np.bincount(rows - rows[0], weights)
    return degrees


def _last_hop_needed(csr: StoredCsr, nodes: NDArray[np.int64], hops: int) -> NDArray[np.uint8]:
    last = np.zeros(csr.row_starts[-1], np.uint8)
    last[nodes] = hops
    for hop in range(hops, 1, -1):
        for _, columns, _ in _entries(csr, last == hop):
            last[columns] = np.maximum(last[columns], hop - 1)
    return last


def _mixture(features: StoredArray) -> NDArray[np.float64]:
    """Weights that give each column about the same say, whatever its scale."""
    largest = abs(features.read_joined(0)).max(axis=0).astype(np.float64)
    signed = np.random.default_rng(0).uniform(1, 2, len(largest)) * (-1) ** np.arange(len(largest))
    return np.asarray(signed / np.where(largest > 0, largest, 1))


def _first_vectors(features: StoredArray, weights: NDArray[np.float64]) -> Vectors:
    vectors = np.ones((3, features.layout.rows))
    for block in range(features.layout.blocks):
        values, nodes = features.read_joined(block), slice(*features.layout.bounds(block))
        vectors[MIXTURE, nodes] = np.einsum("ij,j->i", values, weights)
        vectors[SIZE, nodes] = np.einsum("ij,j->i", abs(values), abs(weights))
    return vectors
