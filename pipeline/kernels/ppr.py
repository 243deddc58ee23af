"""Personalised PageRank by forward push (Andersen, Chung and Lang), on the graph with coarse nodes.

Node n + c is the coarse node of part c. The edge from a node to its coarse node is never stored:
`part` implies it. A coarse node's neighbours, its members and then other coarse nodes, are a second
CSR. Without coarse nodes, `part` is empty.
"""

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels import kernel
from pipeline.kernels.csr import Indices

PADDING = -1
# A slot of the hash table. A threshold of 0 has not been looked up.
NODE, RESIDUAL, THRESHOLD, SCORE = range(4)
FREE = -1.0
# Most targets touch a few thousand nodes, and a table this small stays in cache. A target that
# fills half of it starts again with a larger one.
FIRST_TABLE_BITS = 13
SLOT_BYTES = 4 * 8 + 2 * 8


def table_bits(nodes: int, max_degree: int, alpha: float, epsilon: float) -> int:
    """Enough for any target: after its own, all pushes cross at most 1 / (alpha epsilon) edges."""
    most_touched = min(nodes, int(1 / (alpha * epsilon)) + max_degree + 2)
    return max((2 * most_touched + 1).bit_length(), FIRST_TABLE_BITS)


@kernel
def fill_members(part: Indices, cursors: NDArray[np.int64], coarse_indices: Indices) -> None:
    """Write each node at its part's cursor, and advance the cursor."""
    for node in range(len(part)):
        coarse_indices[cursors[part[node]]] = node
        cursors[part[node]] += 1


@kernel
def _push(
    indptr: NDArray[np.int64],
    indices: Indices,
    part: Indices,
    coarse_indptr: NDArray[np.int64],
    coarse_indices: Indices,
    target: int,
    alpha: float,
    epsilon: float,
    bits: int,
    table: NDArray[np.float64],
    touched: NDArray[np.uint64],
    queue: NDArray[np.uint64],
) -> int:
    """Push until each residual is under epsilon times its node's degree.

    Returns how many slots are listed in `touched`, negated if the table filled up first.
    """
    nodes, has_coarse = len(indptr) - 1, int(len(part) > 0)
    mask, shift = np.uint64((1 << bits) - 1), np.uint64(64 - bits)
    golden, one = np.uint64(0x9E3779B97F4A7C15), np.uint64(1)
    slot = np.uint64(target) * golden >> shift
    table[slot, NODE], table[slot, RESIDUAL] = target, 1.0
    touched[0] = queue[0] = slot  # The target is pushed once, whatever its degree.
    count, head, tail = 1, np.uint64(0), one
    while head != tail:
        pushed = queue[head & mask]
        head += one
        node, residual = int(table[pushed, NODE]), table[pushed, RESIDUAL]
        if node < nodes:
            neighbours, implied = indices[indptr[node] : indptr[node + 1]], has_coarse
            stored = len(neighbours)
        else:
            members = coarse_indices[coarse_indptr[node - nodes] : coarse_indptr[node - nodes + 1]]
            stored, implied = len(members), 0
        degree = stored + implied
        table[pushed, RESIDUAL] = 0.0
        table[pushed, SCORE] += alpha * residual if degree else residual
        if 2 * (count + degree) > mask and (2 << bits) <= len(table):
            return -count
        share = (1 - alpha) * residual / degree
        for entry in range(degree):
            if entry == stored:
                other = nodes + part[node]
            else:
                other = neighbours[entry] if node < nodes else members[entry]
            slot = np.uint64(other) * golden >> shift
            while table[slot, NODE] != other and table[slot, NODE] != FREE:
                slot = (slot + one) & mask
            touched[count] = slot
            count += table[slot, NODE] == FREE
            before = table[slot, RESIDUAL]
            table[slot, NODE], table[slot, RESIDUAL] = other, before + share
            if before + share >= epsilon:  # With less, no degree could let it be pushed.
                if table[slot, THRESHOLD] == 0:
                    if other < nodes:
                        other_degree = indptr[other + 1] - indptr[other] + has_coarse
                    else:
                        other_degree = (
                            coarse_indptr[other - nodes + 1] - coarse_indptr[other - nodes]
                        )
                    table[slot, THRESHOLD] = epsilon * other_degree
                if before < table[slot, THRESHOLD] <= before + share:
                    queue[tail & mask] = slot
                    tail += one
    return count


@kernel
def top_scores(
    indptr: NDArray[np.int64],
    indices: Indices,
    part: Indices,
    coarse_indptr: NDArray[np.int64],
    coarse_indices: Indices,
    targets: NDArray[np.int64],
    alpha: float,
    epsilon: float,
    most_bits: int,
    top_nodes: Indices,
    top: NDArray[np.float32],
) -> None:
    """Each target's best nodes and their scores, (targets, top_k): best first, then by node.

    A score is p + alpha r. That is still a lower bound, and it ranks the nodes that were never
    pushed, as large coarse nodes are not.
    """
    table = np.zeros((1 << most_bits, 4))
    table[:, NODE] = FREE
    touched, queue = np.empty(len(table), np.uint64), np.empty(len(table), np.uint64)
    top_nodes[:], top[:] = PADDING, 0
    last = top.shape[1] - 1
    bits = FIRST_TABLE_BITS
    for row in range(len(targets)):
        best_nodes, best, count = top_nodes[row], top[row], -1
        bits = max(bits - 1, FIRST_TABLE_BITS) if row % 8 == 0 else bits
        while count < 0:
            count = _push(
                indptr, indices, part, coarse_indptr, coarse_indices,
                targets[row], alpha, epsilon, bits, table, touched, queue,
            )  # fmt: skip
            bits += count < 0
            for slot in touched[: abs(count)]:
                node = int(table[slot, NODE])
                score = np.float32(table[slot, SCORE] + alpha * table[slot, RESIDUAL])
                table[slot, NODE] = FREE
                table[slot, RESIDUAL] = table[slot, THRESHOLD] = table[slot, SCORE] = 0.0
                if count < 0 or score < best[last]:
                    continue
                place = last + 1
                while place and (score, -node) > (best[place - 1], -best_nodes[place - 1]):
                    place -= 1
                    if place < last:
                        best[place + 1], best_nodes[place + 1] = best[place], best_nodes[place]
                if place <= last:
                    best[place], best_nodes[place] = score, node
