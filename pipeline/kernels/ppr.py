"""Personalised PageRank by forward push (Andersen, Chung and Lang), on the graph with coarse nodes.

Node n + c is the coarse node of part c. The edge from a node to its coarse node is never stored:
`part` implies it. A coarse node's neighbours, its members and then other coarse nodes, are a second
CSR. Without coarse nodes, `part` is empty.

The order of the pushes decides the scores, within their bound. A bundle's nodes and its scores may
be repaired one without the other, so that order is part of the format.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels import inlined, kernel
from pipeline.kernels.csr import Indices
from pipeline.kernels.hashing import hash_of
from pipeline.kernels.prefetch import prefetch

PADDING = -1
LARGE_DEGREE = 255  # In `degrees`, it stands for that or more.
FIRST_TABLE_BITS = 10
SLOTS_PER_NODE = 8  # While memory allows. Each collision is a mispredicted branch.
HASHED_NEIGHBOURS = 8
PREFETCHED_ENTRIES = 48  # Of the row that is next in the queue.
ONE = np.uint64(1)


class CoarsenedGraph(NamedTuple):
    indptr: NDArray[np.int64]
    indices: Indices
    part: Indices
    coarse_indptr: NDArray[np.int64]
    coarse_indices: Indices
    # Each edge that is crossed needs one. As bytes, they miss the caches far less than `indptr`.
    degrees: NDArray[np.uint8]


class PushSpace(NamedTuple):
    """A thread's memory. A node's place in these arrays is the order in which a push reached it."""

    nodes: NDArray[np.uint64]
    residuals: NDArray[np.float64]
    scores: NDArray[np.float64]
    queue: NDArray[np.uint64]  # A ring of places.
    neighbours: NDArray[np.uint64]  # Two rows: of a real node, and of a coarse one.
    # Hashes a node to its place plus a base. Raising the base empties it, whatever its size.
    table: NDArray[np.int64]

    @classmethod
    def for_nodes(cls, most: int) -> "PushSpace":
        """The system supplies only the pages that come to be used."""
        places = most + 1
        return cls(
            nodes=np.empty(places, np.uint64),
            residuals=np.zeros(places),
            scores=np.zeros(places),
            queue=np.empty(places, np.uint64),
            neighbours=np.empty((2, places), np.uint64),
            table=np.zeros(_table_slots(most), np.int64),
        )

    @staticmethod
    def bytes_for(most: int) -> int:
        return 8 * (6 * (most + 1) + _table_slots(most))


def _table_slots(most: int) -> int:
    return 1 << max((2 * most).bit_length(), FIRST_TABLE_BITS)


def most_reached(nodes: int, alpha: float, epsilon: float, top_k: int) -> int:
    """A bound on the nodes that one target's pushes reach, which no hub changes.

    A push keeps alpha epsilon or more for each edge that it crosses. The target's own push may keep
    less, but then it crosses under 1 / epsilon edges, or else only `top_k`.
    """
    return min(nodes, int((1 + 1 / alpha) / epsilon) + top_k + 2)


@kernel
def fill_members(part: Indices, cursors: NDArray[np.int64], coarse_indices: Indices) -> None:
    """Write each node at its part's cursor, and advance the cursor."""
    for node in range(len(part)):
        coarse_indices[cursors[part[node]]] = node
        cursors[part[node]] += 1


@kernel
def fill_degrees(indptr: NDArray[np.int64], implied: int, degrees: NDArray[np.uint8]) -> None:
    for row in range(len(indptr) - 1):
        degrees[row] = min(indptr[row + 1] - indptr[row] + implied, LARGE_DEGREE)


@inlined
def _signed(value: np.uint64) -> int:
    """Indices are unsigned, to spare the check for negative ones, and the two kinds do not mix."""
    return int(np.int64(value))


@inlined
def _degree(
    indptr: NDArray[np.int64], coarse_indptr: NDArray[np.int64], implied: int, node: int
) -> int:
    coarse = node - (len(indptr) - 1)
    if coarse < 0:
        degree: int = indptr[node + 1] - indptr[node] + implied
    else:
        degree = coarse_indptr[coarse + 1] - coarse_indptr[coarse]
    return degree


@inlined
def _find(
    table: NDArray[np.int64],
    nodes: NDArray[np.uint64],
    bits: int,
    base: int,
    count: int,
    node: np.uint64,
) -> tuple[np.uint64, np.uint64]:
    """The node's slot and its place, which is `count` if it has not been reached."""
    # With this, a new node and a known one take the same branch.
    nodes[np.uint64(count)] = node
    slot = node * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - bits)
    # An empty slot gives a negative place, and so a huge unsigned one.
    place = min(np.uint64(table[slot] - base), np.uint64(count))
    while nodes[place] != node:
        slot = (slot + ONE) & np.uint64((1 << bits) - 1)
        place = min(np.uint64(table[slot] - base), np.uint64(count))
    return slot, place


@inlined
def _next(queue: NDArray[np.uint64], position: np.uint64) -> np.uint64:
    return position + ONE if position + ONE < np.uint64(len(queue)) else np.uint64(0)


@kernel
def _push(
    graph: CoarsenedGraph,
    space: PushSpace,
    target: int,
    alpha: float,
    epsilon: float,
    top_k: int,
    bits: int,
    base: int,
) -> tuple[int, int, int, int]:
    """Push the target, and then until each residual is under epsilon times its node's degree.

    What the target's first push keeps is left out of `space.scores`. Returns the nodes reached,
    how many times one was looked up, and the table's bits and base. This is one function because
    a push takes only tens of nanoseconds, and a call that passes arrays would double that.
    """
    indptr, indices, part, coarse_indptr, coarse_indices, degrees = graph
    nodes, residuals, scores, queue, neighbours, table = space
    real_nodes, implied = len(indptr) - 1, min(len(part), 1)
    count = lookups = 0
    head = tail = pushed = np.uint64(0)
    node, residual = target, 1.0
    # The coarse node that was pushed last. Its neighbours' places stay in the second row.
    coarse, coarse_place, coarse_least = -1, np.uint64(0), 0.0
    while True:
        degree = edges = _degree(indptr, coarse_indptr, implied, node)
        share = (1 - alpha) * residual / degree
        if not count and share < epsilon:
            # No neighbour of this hub will be pushed. They tie, so only the first can be listed.
            edges = min(degree, top_k)

        # List the neighbours.
        row, unknown = np.uint64(node >= real_nodes), 0 if node == coarse else edges
        if node < real_nodes:
            start, stored = indptr[node], min(edges, degree - implied)
            for entry in range(stored):
                neighbours[row, np.uint64(entry)] = neighbour = indices[np.uint64(start + entry)]
                prefetch(degrees, neighbour)
            if stored < edges:
                neighbours[row, stored] = real_nodes + part[node]
        else:
            start = coarse_indptr[node - real_nodes]
            for entry in range(unknown):
                neighbours[row, np.uint64(entry)] = coarse_indices[np.uint64(start + entry)]
            coarse, coarse_place, coarse_least = node, pushed, epsilon * degree

        # Replace them by their places. In a loop of their own, the reads of the table overlap.
        while SLOTS_PER_NODE * (count + unknown) > 1 << bits and 1 << bits < len(table):
            bits, base = bits + 1, base + count
            for known in range(count):
                table[_find(table, nodes, bits, base, count, nodes[known])[0]] = base + known
        for entry in range(unknown):
            slot, place = _find(table, nodes, bits, base, count, neighbours[row, np.uint64(entry)])
            table[slot], neighbours[row, np.uint64(entry)] = base + _signed(place), place
            count += place == np.uint64(count)
        lookups += unknown

        # Give each its share, and queue those that this brings up to their threshold.
        for entry in range(edges):
            place = neighbours[row, np.uint64(entry)]
            other, before = nodes[place], residuals[place]
            residuals[place] = after = before + share
            if after >= epsilon * degrees[other]:
                other_degree = _signed(degrees[other])
                if other_degree == LARGE_DEGREE:
                    other_degree = _degree(indptr, coarse_indptr, implied, _signed(other))
                if before < epsilon * other_degree <= after:
                    queue[tail], tail = place, _next(queue, tail)
                    prefetch(indptr, _signed(other))
                    prefetch(part, _signed(other))

        # Take the next node. One whose only edge leads back to `coarse` is pushed on the spot.
        while True:
            if head == tail:
                return count, lookups, bits, base
            pushed, head = queue[head], _next(queue, head)
            node, residual = _signed(nodes[pushed]), residuals[pushed]
            residuals[pushed] = 0.0
            scores[pushed] += alpha * residual
            is_isolated = coarse >= 0 and node < real_nodes and degrees[np.uint64(node)] == 1
            if not is_isolated or real_nodes + part[np.uint64(node)] != coarse:
                break
            before = residuals[coarse_place]
            residuals[coarse_place] = after = before + (1 - alpha) * residual
            if before < coarse_least <= after:
                queue[tail], tail = coarse_place, _next(queue, tail)
        if head != tail and nodes[queue[head]] < np.uint64(real_nodes):
            for ahead in range(0, PREFETCHED_ENTRIES, 16):
                prefetch(indices, indptr[nodes[queue[head]]] + ahead)


@inlined
def _ranks_above(score: np.float32, node: int, other_score: np.float32, other: int) -> bool:
    return bool((score > other_score) | ((score == other_score) & (node < other)))


@kernel
def _insert(nodes: Indices, scores: NDArray[np.float32], node: int, score: np.float32) -> None:
    """Into a list that is in order, at the cost of its last entry, which must rank below it."""
    place = np.uint64(len(nodes) - 1)
    while place and _ranks_above(score, node, scores[place - ONE], nodes[place - ONE]):
        nodes[place], scores[place] = nodes[place - ONE], scores[place - ONE]
        place -= ONE
    nodes[place], scores[place] = node, score


@kernel
def _list_best(
    space: PushSpace, count: int, alpha: float, best_nodes: Indices, best: NDArray[np.float32]
) -> None:
    nodes, residuals, scores = space.nodes, space.residuals, space.scores
    best_nodes[:], best[:] = PADDING, 0
    last_score, last_node = np.float32(0), PADDING
    for place in range(count):
        node, score = _signed(nodes[place]), np.float32(scores[place] + alpha * residuals[place])
        if _ranks_above(score, node, last_score, last_node):
            _insert(best_nodes, best, node, score)
            last_score, last_node = best[-1], best_nodes[-1]


@kernel
def twin_keys(graph: CoarsenedGraph, targets: NDArray[np.int64]) -> NDArray[np.uint64]:
    """Sorting by these brings twins together: nodes of one part that have the same neighbours.

    It brings each part's nodes together too, whose pushes find much of what they read in cache.
    """
    indptr, indices, part = graph.indptr, graph.indices, graph.part
    keys = np.empty(len(targets), np.uint64)
    for row, node in enumerate(targets):
        key = np.uint64(indptr[node + 1] - indptr[node])
        for entry in range(indptr[node], min(indptr[node + 1], indptr[node] + HASHED_NEIGHBOURS)):
            key = hash_of(key, indices[entry])
        keys[row] = key >> np.uint64(16) | np.uint64(part[node] if len(part) else 0) << 48
    return keys


@inlined
def _are_twins(
    indptr: NDArray[np.int64], indices: Indices, part: Indices, node: int, other: int
) -> bool:
    degree = indptr[node + 1] - indptr[node]
    same = degree == indptr[other + 1] - indptr[other]
    same = same and (not len(part) or part[node] == part[other])
    while same and degree:
        degree -= 1
        same = indices[indptr[node] + degree] == indices[indptr[other] + degree]
    return bool(same)


@kernel
def top_scores(
    graph: CoarsenedGraph,
    space: PushSpace,
    targets: NDArray[np.int64],
    order: NDArray[np.int64],
    alpha: float,
    epsilon: float,
    top_nodes: Indices,
    top: NDArray[np.float32],
) -> int:
    """Each target's best nodes and their scores, (targets, top_k): best first, then by node.

    A score is p + alpha r. That is still a lower bound, and it ranks the nodes that were never
    pushed, as large coarse nodes are not.

    The first push of a target leaves the same residuals as that of its twin. So twins that follow
    one another in `order`, such as isolated nodes or a hub's leaves, share all their pushes.
    `space` must be new. Returns how many times a node was looked up, which measures the work.
    """
    indptr, indices, part = graph.indptr, graph.indices, graph.part
    nodes, residuals, scores, table = space.nodes, space.residuals, space.scores, space.table
    top_k = top.shape[1]
    best_nodes, best = np.empty(top_k, top_nodes.dtype), np.empty(top_k, np.float32)
    bits, base, count, all_lookups, previous = FIRST_TABLE_BITS, 1, 0, 0, -1
    for row in order:
        target = targets[row]
        if previous < 0 or not _are_twins(indptr, indices, part, target, previous):
            residuals[:count], scores[:count] = 0.0, 0.0
            count, lookups, bits, base = _push(
                graph, space, target, alpha, epsilon, top_k, bits, base + count
            )
            all_lookups += lookups
            _list_best(space, count, alpha, best_nodes, best)
        previous = target

        own_score = alpha if count else 1.0  # A node with no edge keeps it all.
        _, found = _find(table, nodes, bits, base, count, np.uint64(target))
        if found != np.uint64(count):
            own_score = own_score + scores[found] + alpha * residuals[found]
        top_nodes[row, -1], top[row, -1], listed = PADDING, 0, 0
        for place in range(top_k):
            if best_nodes[place] != target:
                top_nodes[row, listed], top[row, listed] = best_nodes[place], best[place]
                listed += 1
        if _ranks_above(np.float32(own_score), target, top[row, -1], top_nodes[row, -1]):
            _insert(top_nodes[row], top[row], target, np.float32(own_score))
    return all_lookups
