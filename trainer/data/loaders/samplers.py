"""The ways to choose a batch's targets and the nodes around them."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from hopmill.bundle import Bundle
from trainer.data.rows import Rows, even_batches

Nodes = NDArray[np.int64]
Samples = Iterator[tuple[Rows, Nodes]]  # Target rows, and nodes in any order, with repeats.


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
