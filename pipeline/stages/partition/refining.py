"""Moves single nodes between parts, to cut fewer edges.

Once the best parts are full, no node can join them, however much it would gain. So every other
pass may overfill them, and the next evicts the nodes that they miss the least.
"""

import math
from functools import partial
from itertools import count

import numpy as np

from pipeline.engine.arrays import StoredArray, ceil_div
from pipeline.engine.phases import Phases
from pipeline.kernels import partition as kernels
from pipeline.kernels.csr import Indices
from pipeline.kernels.labels import Labels
from pipeline.stages.graph import Graph
from pipeline.stages.partition.labelling import Found, Labelling, part_dtype

LARGEST_PART, SMALLEST_PART = 1.08, 0.25  # Times the mean.
OVERFILL = 1.3  # Times the largest.
OVERFILLING_PASSES, MOST_PASSES = 10, 12
USUAL_PASSES = 6  # For a forecast.
SETTLED = 0.002  # The share of the cut below which a gain is not worth another pass.


def refine(labelling: Labelling, graph: Graph, sizes: list[int]) -> Phases[int]:
    """`sizes` are the parts' at the start. Returns how many edges are cut in the end."""
    nodes, parts = graph.nodes, len(sizes)
    cap = max(int(LARGEST_PART * nodes / parts), ceil_div(nodes, parts))
    floor = math.ceil(SMALLEST_PART * nodes / parts)
    earlier_cut = math.inf
    for done in count():
        limit = int(OVERFILL * cap) if done % 2 == 0 and done < OVERFILLING_PASSES else cap
        guess = {"cut": 2 * (MOST_PASSES - done), "offered": int(done + 1 < USUAL_PASSES)}
        propose, shape = partial(_propose, sizes, limit), (graph.block_rows, 3)
        counts = yield from labelling.scan("refining", propose, shape, nodes, guess)
        # The last scan's moves are not made, so that its count is that of the result.
        cut = counts["cut"] // 2
        if max(sizes) <= cap:
            if done >= MOST_PASSES or min(counts["offered"], earlier_cut - cut) <= SETTLED * cut:
                break
            earlier_cut = cut
        move = partial(_move, sizes, floor, limit)
        found = yield from labelling.update("refining", move, part_dtype(parts), {"sizes": sizes})
        sizes = found["sizes"]
    return cut


def _propose(
    sizes: list[int],
    cap: int,
    indptr: Indices,
    indices: Indices,
    first_node: int,
    labels: Labels,
    key: np.uint64,
) -> tuple[Indices, Found]:
    moves = np.empty((len(indptr) - 1, 3), indices.dtype)
    proposed, cut, offered = kernels.propose_moves(
        indptr, indices, first_node, labels, np.array(sizes), cap, key, moves
    )
    return moves[:proposed], {"cut": cut, "offered": offered}


def _move(
    sizes_before: list[int], floor: int, cap: int, labels: Labels, moves: StoredArray
) -> tuple[Labels, Found]:
    """Moves that gain, then those that tie, and then, while a part is too large, the least bad."""
    sizes, least_gain = np.array(sizes_before), 1
    blocks = list(moves.read_blocks())
    while any(map(len, blocks)):
        blocks = [
            block[: kernels.apply_moves(block, least_gain, floor, cap, labels, sizes)]
            for block in blocks
        ]
        least_gain = min(least_gain * 3 // 2, least_gain - 1)
    return labels, {"sizes": sizes}
