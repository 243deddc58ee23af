"""Label propagation that gathers nodes into clusters, with a cap on their size.

Clusters are numbered from the largest down, and at first, when each is one node, by degree. So a
label's number tells whether its cluster is full, and which of two is the likelier to last, without
a second random read. A wish is a row of (node, cluster, how many of its neighbours are there).
"""

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels import kernel
from pipeline.kernels.csr import Indices
from pipeline.kernels.hashing import hash_of, stream_key, uniform_of
from pipeline.kernels.labels import AHEAD, EMPTY, root_of
from pipeline.kernels.prefetch import prefetch

VOTERS = 16  # Of a node's neighbours. Clusters need only be mostly right, as parts are refined.
ROWS_AHEAD = 4
# Votes are counted by a label's last bits. Two labels of one row seldom share them, and that can
# only make a wish a poorer one.
VOTE_MASK = (1 << 14) - 1
LABEL_BITS = 40  # A candidate's merit is its votes, shifted by this, less its label.
LARGEST_DEGREE_RANKED, TIE_BITS = 4095, 4


@kernel
def fill_degree_keys(indptr: NDArray[np.int64], first_node: int, seed: int, keys: Indices) -> None:
    """Keys that order the nodes by degree, and at random among equals."""
    key = stream_key(seed, 0)
    for row in range(len(indptr) - 1):
        degree = min(indptr[row + 1] - indptr[row], LARGEST_DEGREE_RANKED)
        tie = np.int64(hash_of(key, first_node + row) >> np.uint64(64 - TIE_BITS))
        keys[first_node + row] = degree << TIE_BITS | tie


@kernel
def choose_clusters(
    indptr: NDArray[np.int64],
    indices: Indices,
    first_node: int,
    labels: Indices,
    full_clusters: int,
    peers: int,
    merging: bool,
    key: np.uint64,
    wishes: Indices,
) -> tuple[int, float]:
    """Write the nodes' wishes. Returns how many there are, and an estimate of the entries cut.

    A node wishes for the commonest cluster with room among its neighbours, and has a vote for its
    own. A tie goes to the larger cluster, but by chance within each run of `peers` labels, a power
    of two, or all would wish for the same few. When `merging`, it names the best other cluster.
    """
    votes, voted = np.zeros(VOTE_MASK + 1, np.uint8), np.empty(VOTERS, np.int64)
    rows, wished, cut = len(indptr) - 1, 0, 0.0
    for row in range(rows):
        upcoming = min(row + ROWS_AHEAD, rows - 1)
        for entry in range(indptr[upcoming], min(indptr[upcoming + 1], indptr[upcoming] + VOTERS)):
            prefetch(labels, indices[np.uint64(entry)])

        node, start, degree = first_node + row, indptr[row], indptr[row + 1] - indptr[row]
        current, voters = labels[node], min(degree, VOTERS)
        shuffle = np.int64(hash_of(key, node)) & (peers - 1)
        # Gathered first and alone, the random reads overlap.
        for voter in range(voters):
            voted[np.uint64(voter)] = labels[np.uint64(indices[np.uint64(start + voter)])]
        best = own_votes = 0
        for voter in range(voters):
            label = voted[np.uint64(voter)]
            slot = label & VOTE_MASK
            votes[slot] += 1
            own_votes += label == current
            is_candidate = (label >= full_clusters) & (label != current)
            merit = (np.int64(votes[slot]) << LABEL_BITS) - (label ^ shuffle)
            best = max(best, merit * is_candidate)
        for voter in range(voters):
            votes[voted[np.uint64(voter)] & VOTE_MASK] = 0

        cut += degree * (voters - own_votes) / max(voters, 1)
        best_votes = -(-best >> LABEL_BITS)
        wishes[wished, 0], wishes[wished, 2] = node, best_votes
        wishes[wished, 1] = ((best_votes << LABEL_BITS) - best) ^ shuffle
        own_merit = ((own_votes + 1) << LABEL_BITS) - (current ^ shuffle)
        wished += best > (0 if merging else own_merit)
    return wished, cut


@kernel
def grant_wishes(wishes: Indices, cap: int, labels: Indices, sizes: Indices) -> None:
    """In their order, while there is room."""
    for wish in range(len(wishes)):
        upcoming = min(wish + AHEAD, len(wishes) - 1)
        prefetch(sizes, wishes[upcoming, 1])
        prefetch(sizes, labels[np.uint64(wishes[upcoming, 0])])
        node, cluster = np.uint64(wishes[wish, 0]), np.uint64(wishes[wish, 1])
        if sizes[cluster] < cap:
            sizes[np.uint64(labels[node])] -= 1
            sizes[cluster] += 1
            labels[node] = cluster


@kernel
def choose_merges(wishes: Indices, labels: Indices, partners: Indices, votes: Indices) -> None:
    """Each cluster's partner becomes the one to which any of its members is tied most strongly."""
    for wish in range(len(wishes)):
        cluster = labels[wishes[wish, 0]]
        if wishes[wish, 2] > votes[cluster]:
            partners[cluster], votes[cluster] = wishes[wish, 1], wishes[wish, 2]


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
        root, partner = root_of(parents, cluster), partners[cluster]
        for candidate in (partner, overflows[partner]):
            if candidate != EMPTY:
                other = root_of(parents, candidate)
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
        labels[node] = root_of(parents, labels[node])


@kernel
def sample_cut_edges(
    indptr: NDArray[np.int64],
    indices: Indices,
    first_node: int,
    labels: Indices,
    clusters: int,
    step: int,
    key: np.uint64,
    pairs: Indices,
) -> int:
    """Look at one entry in each `step`, and list those that join two of the first `clusters`.

    As many as fit go to `pairs`, (edges, 2), as their labels. Returns how many did. An edge is seen
    only from the end with the smaller label.
    """
    found = row = 0
    for start in range(0, len(indices), step):
        entry = start + int(uniform_of(key, first_node + start) * step)
        if entry >= len(indices) or found == len(pairs):
            break
        while indptr[row + 1] <= entry:
            row += 1
        label, other = labels[first_node + row], labels[indices[entry]]
        pairs[found, 0], pairs[found, 1] = label, other
        found += label < other < clusters
    return found
