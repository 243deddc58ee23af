"""Whether a relation's direction is real, or only the way in which its pairs were written.

An undirected graph is usually saved with each pair once, and the earlier node first. A node's share
of outgoing edges then gives away its place in that order and, if the nodes were sorted by label,
its label. Whatever the order was, such edges form no cycle, while nearly all directed graphs have
one. A few stray rows can add cycles, so the nodes' own order is tried too. The statistics of a
relation that only follows an order count each edge at both of its ends.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.wording import show
from pipeline.engine.builds import Build, Receipt
from pipeline.kernels.cycles import has_cycle
from pipeline.sources.base import Relation
from pipeline.stages.ingest.blocks import PIECE_VALUES, in_pieces

LEAST_EDGES = 32  # Fewer may follow an order by chance.
MOST_STRAY_SHARE = 0.1  # Of the pairs, those that may run against the nodes' order.
# Of a larger relation, only the edges between its busiest nodes are searched. They are the
# likeliest to be on a cycle, and missing one errs on the safe side.
MOST_SEARCHED_EDGES = 1 << 18
BYTES_PER_NODE, BYTES_PER_EDGE = 32, 80
CORE_SECONDS_PER_EDGE = 4e-8

Pairs = NDArray[Any]


def is_in_doubt(relation: Relation) -> bool:
    """Whether only its edges can tell."""
    return relation.has_direction is None and relation.between[0] == relation.between[1]


def search_bytes(nodes: int, rows: int) -> int:
    return BYTES_PER_NODE * nodes + BYTES_PER_EDGE * min(
        rows, 2 * MOST_SEARCHED_EDGES + PIECE_VALUES
    )


def search(relation: Relation, nodes: int, pieces: Callable[[], Iterator[Pairs]]) -> Receipt:
    """The same in whatever order the edges come."""
    is_ordered = is_only_an_order(nodes, pieces)
    return Receipt(found={"ordered": relation.name} if is_ordered else {})


def counts_at_both_ends(relation: Relation, build: Build) -> bool:
    """Once `build` has searched the relations that are in doubt."""
    if relation.between[0] != relation.between[1]:
        return False
    return relation.has_direction is False or relation.name in build.all_found("ordered")


def describe_ordered(build: Build) -> str:
    """Empty if every relation that was searched keeps its direction."""
    if not (names := sorted(build.all_found("ordered"))):
        return ""
    return (
        f"the pairs of {' and '.join(map(show, names))} seem to be listed once and in order, so "
        "the `in` and `out` statistics both count all of a node's edges. If their direction is "
        "real, give the table `directed_statistics: true` in dataset.yaml"
    )


def is_only_an_order(nodes: int, pieces: Callable[[], Iterator[Pairs]]) -> bool:
    def without_loops() -> Iterator[Pairs]:
        for _, pairs in (piece for block in pieces() for piece in in_pieces(block, 0)):
            is_loop = pairs[:, 0] == pairs[:, 1]
            yield pairs.compress(~is_loop, axis=0) if is_loop.any() else pairs

    degrees = np.zeros((2, nodes), np.int64)
    for pairs in without_loops():
        for end in (0, 1):
            np.add.at(degrees[end], pairs[:, end], 1)
    if degrees[0].sum() < LEAST_EDGES:
        return False
    traffic = degrees.min(axis=0)
    del degrees
    busiest = _Busiest(traffic)
    for pairs in without_loops():
        busiest.add(pairs)
    used, renumbered = np.unique(busiest.trim(), return_inverse=True)
    searched = renumbered.reshape(-1, 2)
    return not has_cycle(searched, len(used)) or _is_nearly_in_order(searched, len(used))


def _is_nearly_in_order(pairs: Pairs, nodes: int) -> bool:
    """Of distinct pairs. Those against the order are no strays if most are answers to others."""
    against = np.count_nonzero(pairs[:, 0] > pairs[:, 1])
    against = min(against, len(pairs) - against)
    if against > MOST_STRAY_SHARE * len(pairs):
        return False
    answers = len(pairs) - len(_distinct(np.sort(pairs, axis=1), nodes))
    return bool(2 * answers <= against)


def _distinct(pairs: Pairs, nodes: int) -> Pairs:
    # np.unique hashes such keys, which takes dozens of times as long as sorting them.
    keys = np.sort(pairs[:, 0] * nodes + pairs[:, 1])
    keys = np.concatenate([keys[:1], keys[1:][keys[1:] != keys[:-1]]])
    return np.column_stack(np.divmod(keys, nodes))


class _Busiest:
    """The distinct edges between as many of the busiest nodes as there is room for."""

    def __init__(self, traffic: NDArray[np.int64]) -> None:
        self._ranks = traffic * len(traffic) + np.arange(len(traffic))  # Numbers break ties.
        self._is_busy = traffic > 0  # Any other node is on no cycle.
        self._kept, self._count = [np.empty((0, 2), np.uint64)], 0

    def add(self, pairs: Pairs) -> None:
        is_kept = self._is_busy.take(pairs[:, 0]) & self._is_busy.take(pairs[:, 1])
        self._kept.append(pairs.compress(is_kept, axis=0).astype(np.uint64))
        self._count += len(self._kept[-1])
        if self._count > 2 * MOST_SEARCHED_EDGES:
            self.trim()

    def trim(self) -> Pairs:
        # Repeats go first, or those between two hubs could take every place.
        pairs = _distinct(np.concatenate(self._kept), len(self._ranks))
        if len(pairs) > MOST_SEARCHED_EDGES:
            least = np.minimum(self._ranks[pairs[:, 0]], self._ranks[pairs[:, 1]])
            floor = np.partition(least, -MOST_SEARCHED_EDGES - 1)[-MOST_SEARCHED_EDGES - 1]
            self._is_busy, pairs = self._ranks > floor, pairs.compress(least > floor, axis=0)
        self._kept, self._count = [pairs], len(pairs)
        return pairs
