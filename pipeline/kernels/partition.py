"""Label propagation with a cap on each label's size, for clustering and for refining parts.

A pass has two halves. Row blocks propose moves, in parallel, against labels that stay frozen. Then
one thread applies the moves in the order of the nodes. So the workers never change the result.
A move is a row of (node, label, gain).
"""

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels import kernel
from pipeline.kernels.csr import Indices
from pipeline.kernels.hashing import hash_of, stream_key, uniform_of

EMPTY = -1


@kernel
def propose_moves(
    indptr: NDArray[np.int64],
    indices: Indices,
    first_node: int,
    labels: Indices,
    sizes: Indices,
    cap: int,
    merging: bool,
    seed: int,
    turn: int,
    moves: Indices,
) -> int:
    """Write each node's best move to `moves`, and return how many there are.

    A node's best label is the commonest among its neighbours that has room. Half of the nodes take
    part in each turn, and the others in the next, or neighbours would trade labels for ever. A node
    whose label is over the cap always proposes, to EMPTY if no neighbour has room.

    When `merging`, every node names the best other label that has room for all of its own.
    """
    most_degree = 0
    for row in range(len(indptr) - 1):
        most_degree = max(most_degree, indptr[row + 1] - indptr[row])
    # A table of (label, count), of which each row uses a prefix of 2 to 4 times its degree.
    keys = np.full(4 * most_degree + 4, EMPTY, labels.dtype)
    counts = np.zeros(len(keys), np.int32)
    seen = np.empty(most_degree, np.int64)
    turn_key, tie_key = stream_key(seed, turn // 2), stream_key(seed + 1, turn)
    proposed = 0
    for row in range(len(indptr) - 1):
        node = first_node + row
        current = labels[node]
        must_propose = merging or sizes[current] > cap
        if not must_propose and (np.int64(hash_of(turn_key, node)) + turn) & 1:
            continue
        neighbours = indices[indptr[row] : indptr[row + 1]]
        # Gathered first and alone, the random reads overlap.
        for entry in range(len(neighbours)):
            seen[entry] = labels[np.uint64(neighbours[entry])]
        mask, distinct, current_count = 3, 0, 0
        while mask < 2 * len(neighbours):
            mask = 2 * mask + 1
        for entry in range(len(neighbours)):
            label = seen[entry]
            if label == current:
                current_count += 1
                continue
            slot = (label * 0x9E3779B1 >> 15) & mask
            while keys[slot] != EMPTY and keys[slot] != label:
                slot = (slot + 1) & mask
            if keys[slot] == EMPTY:
                keys[slot], seen[distinct] = label, slot
                distinct += 1
            counts[slot] += 1

        room = cap - (sizes[current] if merging else 1)
        best, best_count, best_tie = EMPTY, 0 if must_propose else current_count + 1, np.uint64(0)
        node_key = hash_of(tie_key, node)
        for slot in seen[:distinct]:
            label, count = keys[slot], counts[slot]
            keys[slot], counts[slot] = EMPTY, 0
            if count >= best_count:
                tie = hash_of(node_key, label)
                if (count > best_count or tie >= best_tie) and sizes[label] <= room:
                    best, best_count, best_tie = label, count, tie
        if best != EMPTY or sizes[current] > cap:
            moves[proposed, 0], moves[proposed, 1] = node, best
            moves[proposed, 2] = best_count - (0 if merging else current_count)
            proposed += 1
    return proposed


@kernel
def apply_moves(
    moves: Indices, least_gain: int, floor: int, cap: int, labels: Indices, sizes: Indices
) -> int:
    """Make the moves of at least this gain that keep sizes in bounds. Returns how many.

    A move that gains nothing is made only to bring a label down to the cap, and goes to the
    smallest label if its own choice has filled up.
    """
    moved = 0
    for move in range(len(moves)):
        node, label, gain = moves[move, 0], moves[move, 1], moves[move, 2]
        current = labels[node]
        is_evicted = sizes[current] > cap
        is_wanted = label != current and gain >= least_gain and (gain > 0 or is_evicted)
        if not is_wanted or sizes[current] <= floor:
            continue
        # A label that has emptied has lost the neighbours that made it worth joining.
        if label == EMPTY or not 0 < sizes[label] < cap:
            if not is_evicted:
                continue
            label = sizes.argmin()
        labels[node] = label
        sizes[current] -= 1
        sizes[label] += 1
        moved += 1
    return moved


@kernel
def choose_merges(moves: Indices, labels: Indices, partners: Indices, gains: Indices) -> None:
    """Each cluster's partner becomes the one to which any of its members is tied most strongly."""
    for move in range(len(moves)):
        cluster = labels[moves[move, 0]]
        if moves[move, 2] > gains[cluster]:
            partners[cluster], gains[cluster] = moves[move, 1], moves[move, 2]


@kernel
def _root(parents: Indices, cluster: int) -> int:
    while parents[cluster] != cluster:
        parents[cluster] = parents[parents[cluster]]
        cluster = parents[cluster]
    return cluster


@kernel
def merge_clusters(partners: Indices, cap: int, labels: Indices, sizes: Indices) -> None:
    """Join each cluster to its partner while the cap allows.

    Those that do not fit join the others that wanted the same partner, as the leaves of a hub do.
    Those with no partner, such as isolated nodes, join each other. Without these two rules a graph
    of stars or of small components would never get small.
    """
    parents = np.arange(len(sizes)).astype(labels.dtype)
    overflows = np.full(len(sizes) + 1, EMPTY, labels.dtype)  # The last is for EMPTY.
    for cluster in range(len(sizes)):
        root, partner = _root(parents, cluster), partners[cluster]
        if not sizes[root]:
            continue
        for candidate in (partner, overflows[partner]):
            if candidate != EMPTY:
                other = _root(parents, candidate)
                if other == root:
                    break
                if sizes[root] + sizes[other] <= cap:
                    parents[root] = other
                    sizes[other] += sizes[root]
                    sizes[root] = 0
                    break
        else:
            overflows[partner] = root
    for node in range(len(labels)):
        labels[node] = _root(parents, labels[node])


@kernel
def count_sizes(labels: Indices, sizes: Indices) -> None:
    """`np.bincount`, without its copies in int64."""
    for label in labels:
        sizes[label] += 1


@kernel
def relabel(labels: Indices, new_labels: Indices) -> None:
    for node in range(len(labels)):
        labels[node] = new_labels[labels[node]]


@kernel
def cut_edges(
    indptr: NDArray[np.int64],
    indices: Indices,
    first_node: int,
    labels: Indices,
    share: float,
    seed: int,
    pairs: Indices,
) -> int:
    """Count a seeded share of the edges whose ends differ in label, each from its smaller end.

    As many as fit have their two labels written to `pairs`, (edges, 2).
    """
    found = 0
    for row in range(len(indptr) - 1):
        node = first_node + row
        current, key = labels[node], stream_key(seed, node)
        for neighbour in indices[indptr[row] : indptr[row + 1]]:
            is_cut = neighbour > node and labels[np.uint64(neighbour)] != current
            if is_cut and (share >= 1 or uniform_of(key, neighbour) < share):
                if found < len(pairs):
                    pairs[found, 0], pairs[found, 1] = current, labels[neighbour]
                found += 1
    return found
