"""The ways to choose a batch's targets and the nodes around them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import Bundle
from trainer.batches import Rows, even_batches

Nodes = NDArray[np.int64]
Samples = Iterator[tuple[Rows, Nodes]]  # Target rows, and nodes in any order, with repeats.


class Topology:
    """The mapped graph. Node n + c is the coarse node of part c."""

    def __init__(self, bundle: Bundle) -> None:
        self.indptr, self.indices = bundle.array("indptr"), bundle.array("indices")
        self.part = bundle.array("part")
        self.num_nodes = len(self.part)
        self.coarse_nodes = self.num_nodes + np.arange(len(bundle.array("coarse_features")))


@dataclass(frozen=True)
class Sampling:
    bundle: Bundle
    graph: Topology
    fanouts: tuple[int, ...]
    batch_size: int
    rng: np.random.Generator | None  # None when scoring, whose batches are the same every time.

    @property
    def order(self) -> np.random.Generator:
        """Shuffles the targets, even for scoring.

        A node's output depends on the others in its batch, and a file is often sorted by label. In
        the file's order, a node would be batched with its own class, and the score would flatter.
        """
        return self.rng or np.random.default_rng(0)


def by_ppr(sampling: Sampling, rows: Rows) -> Samples:
    """The targets' stored lists."""
    lists = sampling.bundle.array("ppr_nodes")
    for chosen in even_batches(rows, sampling.batch_size, sampling.order):
        nodes = lists[chosen].ravel()
        yield chosen, nodes[nodes >= 0]


def by_cluster(sampling: Sampling, rows: Rows) -> Samples:
    """Whole parts, as in Cluster-GCN, and all the coarse nodes.

    Parts are added until the batch has its targets, or as many nodes as their lists could hold.
    It holds at least one part, however large.
    """
    graph = sampling.graph
    most_nodes = sampling.batch_size * sampling.bundle.manifest.settings["ppr.top_k"]
    row_parts = graph.part[sampling.bundle.array("node_index")[rows]]
    sizes = np.zeros(graph.part.max() + 1, np.int64)
    np.add.at(sizes, graph.part, 1)
    targets = np.bincount(row_parts, minlength=len(sizes))
    waiting = sampling.order.permutation(len(sizes))
    while len(waiting):
        fits = (targets[waiting].cumsum() <= sampling.batch_size) & (
            sizes[waiting].cumsum() <= most_nodes
        )
        parts, waiting = np.split(waiting, [max(fits.sum(), 1)])
        is_chosen = np.isin(np.arange(len(sizes)), parts)
        if len(chosen := rows[is_chosen[row_parts]]):
            members = np.flatnonzero(is_chosen[graph.part])
            yield chosen, np.concatenate([members, graph.coarse_nodes])


def by_neighbor(sampling: Sampling, rows: Rows) -> Samples:
    """A few neighbours of each node, hop by hop as in GraphSAGE, and their coarse nodes."""
    graph, rng = sampling.graph, sampling.rng or np.random.default_rng(0)
    for chosen in even_batches(rows, sampling.batch_size, sampling.order):
        nodes = frontier = sampling.bundle.array("node_index")[chosen]
        for fanout in sampling.fanouts:
            starts = graph.indptr[frontier, None]
            degrees = graph.indptr[frontier + 1, None] - starts
            # Evenly spaced from a random start: no repeats, and each neighbour is equally likely.
            taken = np.minimum(degrees, fanout)
            steps = np.arange(taken.max(initial=0))
            places = (rng.integers(degrees.clip(1)) + steps * degrees) // taken.clip(1)
            frontier = np.setdiff1d(graph.indices[(starts + places)[steps < taken]], nodes)
            nodes = np.concatenate([nodes, frontier])
        if len(graph.coarse_nodes):
            nodes = np.concatenate([nodes, graph.coarse_nodes[graph.part[nodes]]])
        yield chosen, nodes


def in_full(sampling: Sampling, rows: Rows) -> Samples:
    """The whole graph as one batch, as earlier implicit networks train."""
    yield rows, np.arange(sampling.graph.num_nodes + len(sampling.graph.coarse_nodes))


SAMPLERS: dict[str, Callable[[Sampling, Rows], Samples]] = {
    "ppr": by_ppr,
    "cluster": by_cluster,
    "neighbor": by_neighbor,
    "full": in_full,
}
