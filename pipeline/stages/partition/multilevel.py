"""Partitions a graph that METIS could not hold.

Label propagation gathers the nodes into small clusters. METIS splits the graph of the clusters,
whose edges are a sample of bounded size. Label propagation then refines the parts, node by node.
"""

import math
from functools import partial
from itertools import count

import numpy as np

from pipeline import metis
from pipeline.engine.arrays import StoredArray, ceil_div
from pipeline.engine.budget import Memory
from pipeline.engine.phases import Phases
from pipeline.kernels import partition as kernels
from pipeline.kernels.csr import Indices
from pipeline.stages.graph import Graph
from pipeline.stages.partition.labelling import Counts, Labelling, scan_cut

CLUSTERS_PER_PART = 8  # At the least. METIS needs pieces well below a part's size to balance.
SAMPLED_EDGES = 1_000_000
MAX_CLUSTERS = SAMPLED_EDGES // 25  # Any more, and many would have no edge in the sample.
LARGEST_PART, SMALLEST_PART = 1.08, 0.25  # Times the mean.
# In turns, each of which half of the nodes take part in.
MAX_CLUSTERING_TURNS = 12
MAX_REFINING_TURNS = 16
SETTLED_CLUSTERING = 0.1  # The share of the nodes that moved in the last two turns.
SETTLED_REFINING = 0.001
USUAL_TURNS = 10  # Of each kind, for a forecast.


def multilevel(labelling: Labelling, graph: Graph, parts: int, seed: int) -> Phases[None]:
    nodes, turns = graph.nodes, count()

    def turn(
        title: str, cap: int, floor: int = 0, merging: bool = False, expects_moves: bool = False
    ) -> Phases[Counts]:
        propose = partial(_propose, cap, merging, seed, next(turns))
        yield from labelling.scan(title, propose, 3, graph.geometry.csr_block_rows, nodes)
        update = partial(_merge, cap) if merging else partial(_move, floor, cap)
        return (
            yield from labelling.update(
                title, update, {"moved": nodes * expects_moves, "in_use": 1}
            )
        )

    def settle(title: str, cap: int, most: int, settled: float, floor: int = 0) -> Phases[Counts]:
        for done in range(2, most + 1, 2):
            first = yield from turn(title, cap, floor, expects_moves=done < USUAL_TURNS)
            second = yield from turn(title, cap, floor)
            if first["moved"] + second["moved"] <= settled * nodes:
                break
        return second

    cap = max(nodes // (parts * CLUSTERS_PER_PART), 1)
    # Half of the cap, which leaves full clusters room to take in the stragglers around them.
    state = yield from settle(
        "clustering", ceil_div(cap, 2), MAX_CLUSTERING_TURNS, SETTLED_CLUSTERING
    )
    while (clusters := state["in_use"]) > _max_clusters(parts):
        yield from turn("merging clusters", cap, merging=True)
        state = yield from turn("clustering", cap)
        if state["in_use"] > 0.9 * clusters:  # The cap is in the way.
            cap *= 2

    share = min(SAMPLED_EDGES / max((yield from labelling.cut()), 1), 1.0)
    most_pairs = 2 * SAMPLED_EDGES
    sample, entries = partial(scan_cut, share, seed, most_pairs), min(graph.csr.entries, most_pairs)
    yield from labelling.scan("sampling", sample, 2, most_pairs, entries // 2)
    metis_bytes = metis.peak_bytes(min(nodes, _max_clusters(parts)), entries)
    memory = Memory(4 * nodes * graph.geometry.index_bytes + metis_bytes)
    split = partial(_split_clusters, parts, seed)
    yield from labelling.update("METIS", split, {}, memory, entries * metis.CORE_SECONDS_PER_ENTRY)

    cap = max(int(LARGEST_PART * nodes / parts), ceil_div(nodes, parts))
    floor = math.ceil(SMALLEST_PART * nodes / parts)
    yield from settle("refining", cap, MAX_REFINING_TURNS, SETTLED_REFINING, floor)


def _max_clusters(parts: int) -> int:
    return max(MAX_CLUSTERS, 4 * CLUSTERS_PER_PART * parts)


def _propose(
    cap: int,
    merging: bool,
    seed: int,
    turn: int,
    indptr: Indices,
    indices: Indices,
    first_node: int,
    labels: Indices,
    sizes: Indices,
) -> tuple[Indices, Counts]:
    moves = np.empty((len(indptr) - 1, 3), labels.dtype)
    proposed = kernels.propose_moves(
        indptr, indices, first_node, labels, sizes, cap, merging, seed, turn, moves
    )
    return moves[:proposed], {}


def _move(floor: int, cap: int, labels: Indices, sizes: Indices, moves: StoredArray) -> Counts:
    """First the moves that gain. Then, while a part is too large, those that lose the least."""
    moved, least_gain = 0, 1
    while least_gain == 1 or sizes.max() > cap:
        moved += sum(
            kernels.apply_moves(m, least_gain, floor, cap, labels, sizes)
            for m in moves.read_blocks()
        )
        least_gain = min(2 * least_gain, least_gain - 1)
    return {"moved": moved, "in_use": int(np.count_nonzero(sizes))}


def _merge(cap: int, labels: Indices, sizes: Indices, moves: StoredArray) -> Counts:
    partners, gains = np.full_like(sizes, kernels.EMPTY), np.zeros_like(sizes)
    for block in moves.read_blocks():
        kernels.choose_merges(block, labels, partners, gains)
    del gains
    kernels.merge_clusters(partners, cap, labels, sizes)
    return {}


def _split_clusters(
    parts: int, seed: int, labels: Indices, sizes: Indices, sample: StoredArray
) -> Counts:
    in_use = np.flatnonzero(sizes)
    pairs = np.searchsorted(in_use, np.concatenate(list(sample.read_blocks())))
    clusters = len(in_use)
    keys = np.concatenate([pairs @ [clusters, 1], pairs @ [1, clusters]])
    keys, weights = np.unique(keys, return_counts=True)
    indptr = np.searchsorted(keys, np.arange(clusters + 1) * clusters)
    del pairs
    sizes[in_use] = metis.part_graph(
        indptr, keys % clusters, parts, seed, vweights=sizes[in_use], eweights=weights
    )
    kernels.relabel(labels, sizes)
    return {"label_count": parts}
