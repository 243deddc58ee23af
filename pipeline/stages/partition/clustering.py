"""Gathers the nodes into clusters, until a few large ones hold nearly all of them."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from pipeline.engine.arrays import StoredArray, ceil_div, ceil_power_of_two
from pipeline.engine.phases import Phases
from pipeline.kernels import clustering as kernels
from pipeline.kernels.csr import Indices
from pipeline.kernels.labels import EMPTY, relabel, replace_by_rank
from pipeline.stages.graph import Graph
from pipeline.stages.partition.labelling import Found, Labelling, count_labels
from pipeline.stages.stored_csr import StoredCsr

CLUSTERS_PER_PART = 8  # At the least. METIS needs pieces well below a part's size to balance.
LEAST_PASSES, MOST_PASSES = 3, 6  # Before any merging.
COVERED = 0.9  # The share of the nodes that the leading clusters must hold.
SHRINKING = 0.7  # A pass that leaves out less than this times as many nodes earns another.


@dataclass(frozen=True)
class Clusters:
    """They are numbered from the largest down."""

    count: int
    full: int  # How many are at the cap.
    left_out: int  # The nodes that are in none of the leading clusters.
    cut_entries: int = 0  # An estimate, which tends to be high.


def cluster(
    labelling: Labelling, graph: Graph, parts: int, leading: int, seed: int
) -> Phases[Clusters]:
    """Go on until the `leading` largest clusters hold enough of the nodes."""
    nodes, dtype = graph.nodes, graph.geometry.index_dtype
    peers = ceil_power_of_two(4 * CLUSTERS_PER_PART * parts)
    allowed_out = (1 - COVERED) * nodes

    def one_pass(clusters: Clusters, cap: int, merging: bool = False) -> Phases[Clusters]:
        title = "merging clusters" if merging else "clustering"
        # A cluster that is too large for any partner still draws its neighbours together.
        choose = partial(_choose, 0 if merging else clusters.full, peers, merging)
        shape = graph.block_rows, 3
        counts = yield from labelling.scan(title, choose, shape, nodes, {"cut": 1})
        update = partial(_merge if merging else _grant, clusters.count, cap, leading)
        guess = {"count": leading, "full": 0, "left_out": 0}
        found = yield from labelling.update(title, update, dtype, guess)
        return Clusters(**found, cut_entries=counts["cut"])

    rank = partial(_rank_by_degree, graph.csr, dtype, seed)
    yield from labelling.update("ranking by degree", rank, dtype, {})
    clusters = Clusters(count=nodes, full=0, left_out=nodes)
    cap = max(nodes // (parts * CLUSTERS_PER_PART), 1)
    for done in range(1, MOST_PASSES + 1):
        # Half of the cap, which leaves full clusters room to take in the stragglers around them.
        before, clusters = clusters, (yield from one_pass(clusters, ceil_div(cap, 2)))
        is_promising = allowed_out < clusters.left_out < SHRINKING * before.left_out
        if done >= LEAST_PASSES and not is_promising:
            break
    while clusters.left_out > allowed_out:
        before, merged = clusters, (yield from one_pass(clusters, cap, merging=True))
        clusters = yield from one_pass(merged, cap)
        if clusters.count > 0.9 * before.count:  # The cap is in the way.
            cap *= 2
    return clusters


def _rank_by_degree(csr: StoredCsr, dtype: str, seed: int) -> tuple[Indices, Found]:
    """Each node is a cluster of its own. Nodes are drawn to hubs, and so soon share clusters."""
    labels = np.empty(csr.row_starts[-1], dtype)
    for block, indptr in enumerate(csr.indptr.read_blocks()):
        kernels.fill_degree_keys(indptr, csr.row_starts[block], seed, labels)
    replace_by_rank(labels)
    return labels, {}


def _choose(
    full: int,
    peers: int,
    merging: bool,
    indptr: Indices,
    indices: Indices,
    first_node: int,
    labels: Indices,
    key: np.uint64,
) -> tuple[Indices, Found]:
    wishes = np.empty((len(indptr) - 1, 3), labels.dtype)
    wished, cut = kernels.choose_clusters(
        indptr, indices, first_node, labels, full, peers, merging, key, wishes
    )
    return wishes[:wished], {"cut": round(cut)}


def _grant(
    count: int, cap: int, leading: int, labels: Indices, wishes: StoredArray
) -> tuple[Indices, Found]:
    is_alone = count == len(labels)
    sizes = np.ones_like(labels) if is_alone else count_labels(labels, count)
    for block in wishes.read_blocks():
        kernels.grant_wishes(block, cap, labels, sizes)
    return _number_by_size(labels, sizes, cap, leading)


def _merge(
    count: int, cap: int, leading: int, labels: Indices, wishes: StoredArray
) -> tuple[Indices, Found]:
    sizes = count_labels(labels, count)
    partners, votes = np.full_like(sizes, EMPTY), np.zeros_like(sizes)
    for block in wishes.read_blocks():
        kernels.choose_merges(block, labels, partners, votes)
    del votes
    kernels.merge_clusters(partners, cap, labels, sizes)
    return _number_by_size(labels, sizes, cap, leading)


def _number_by_size(
    labels: Indices, sizes: Indices, cap: int, leading: int
) -> tuple[Indices, Found]:
    ranks = sizes.copy()
    replace_by_rank(ranks)
    relabel(labels, ranks, labels)
    return labels, {
        "count": np.count_nonzero(sizes),
        "full": np.count_nonzero(sizes >= cap),
        "left_out": len(labels) - sizes[ranks < leading].sum(),
    }
