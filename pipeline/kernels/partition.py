"""Label propagation that refines parts, with a cap on their size.

A move is a row of (node, part, gain), where the gain is how many fewer edges would be cut.
"""

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels import kernel
from pipeline.kernels.csr import Indices
from pipeline.kernels.hashing import hash_of
from pipeline.kernels.labels import AHEAD, EMPTY, Labels
from pipeline.kernels.prefetch import prefetch

PART_BITS = 16  # A candidate's merit is its votes, shifted by this, plus its shuffled number.
PART_MASK = (1 << PART_BITS) - 1
SMALL_GAIN = 1


@kernel
def propose_moves(
    indptr: NDArray[np.int64],
    indices: Indices,
    first_node: int,
    labels: Labels,
    sizes: Indices,
    cap: int,
    key: np.uint64,
    moves: Indices,
) -> tuple[int, int, int]:
    """Write the nodes' best moves. Returns how many, the entries cut, and the gains on offer.

    A node's best part is the commonest among its neighbours that has room. A move of small gain or
    none is proposed only upwards, in an order of the parts that `key` draws, or neighbours would
    trade parts for ever. A node whose part is over the cap always proposes, to EMPTY if no
    neighbour has room.
    """
    rows, last_entry, most_degree = len(indptr) - 1, len(indices) - 1, 0
    for row in range(rows):
        most_degree = max(most_degree, indptr[row + 1] - indptr[row])
    votes, voted = np.zeros(len(sizes), np.int64), np.empty(most_degree, labels.dtype)
    proposed = cut = offered = 0
    for row in range(rows):
        node, start, degree = first_node + row, indptr[row], indptr[row + 1] - indptr[row]
        current, own_votes = labels[node], 0
        for voter in range(degree):
            prefetch(labels, indices[np.uint64(min(start + voter + AHEAD, last_entry))])
            voted[np.uint64(voter)] = part = labels[np.uint64(indices[np.uint64(start + voter)])]
            own_votes += part == current
        cut += degree - own_votes
        is_overfull = sizes[current] > cap
        if 2 * own_votes > degree and not is_overfull:
            continue

        shuffle, best = int(np.int64(hash_of(key, node))) & PART_MASK, 0
        for voter in range(degree):
            part = voted[np.uint64(voter)]
            votes[part] += 1
            is_candidate = (sizes[part] < cap) & (part != current)
            best = max(best, (votes[part] << PART_BITS | (part ^ shuffle)) * is_candidate)
        for voter in range(degree):
            votes[voted[np.uint64(voter)]] = 0

        chosen = (best & PART_MASK) ^ shuffle if best else EMPTY
        gain = (best >> PART_BITS) - own_votes
        offered += max(gain, 0)
        is_upwards = hash_of(~key, chosen) > hash_of(~key, int(np.int64(current)))
        if is_overfull or (chosen != EMPTY and gain >= 0 and (is_upwards or gain > SMALL_GAIN)):
            moves[proposed, 0], moves[proposed, 1], moves[proposed, 2] = node, chosen, gain
            proposed += 1
    return proposed, cut, offered


@kernel
def apply_moves(
    moves: Indices, least_gain: int, floor: int, cap: int, labels: Labels, sizes: Indices
) -> int:
    """Make the moves of at least this gain that keep sizes in bounds. Returns how many are left.

    Those are the moves of less gain, which end up at the front of `moves`. One that loses is made
    only to bring a part down to the cap. It goes to a small part if its own choice has filled up.
    """
    left, small_part = 0, sizes.argmin()
    for move in range(len(moves)):
        node, part, gain = moves[move, 0], np.int64(moves[move, 1]), moves[move, 2]
        current = labels[np.uint64(node)]
        is_evicted = sizes[current] > cap
        if (gain < 0 and not is_evicted) or sizes[current] <= floor:
            continue
        if gain < least_gain:
            moves[left, 0], moves[left, 1], moves[left, 2] = node, part, gain
            left += 1
            continue
        if part == EMPTY or sizes[part] >= cap:
            if not is_evicted:
                continue
            if sizes[small_part] * len(sizes) >= len(labels):
                small_part = sizes.argmin()
            part = small_part
        labels[np.uint64(node)] = part
        sizes[current] -= 1
        sizes[part] += 1
    return left
