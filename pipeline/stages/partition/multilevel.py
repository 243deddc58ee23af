"""Partitions a graph that METIS could not hold.

Label propagation gathers the nodes into small clusters. METIS splits the graph of the leading
clusters, whose edges are a sample of bounded size. Label propagation then refines the parts.
"""

from functools import partial

import numpy as np

from pipeline import metis
from pipeline.engine.arrays import StoredArray, ceil_div
from pipeline.engine.budget import Memory
from pipeline.engine.phases import Phases
from pipeline.kernels.clustering import sample_cut_edges
from pipeline.kernels.csr import Indices
from pipeline.kernels.labels import Labels, relabel
from pipeline.stages.graph import Graph
from pipeline.stages.partition.clustering import CLUSTERS_PER_PART, cluster
from pipeline.stages.partition.labelling import Found, Labelling, count_labels, part_dtype
from pipeline.stages.partition.refining import LARGEST_PART, refine

# Between these bounds the sample grows with the graph, so that METIS takes a small share of the
# time, and with the parts.
LEAST_SAMPLED_EDGES, MOST_SAMPLED_EDGES = 300_000, 1_000_000
ENTRIES_PER_SAMPLED_EDGE, SAMPLED_EDGES_PER_PART = 400, 1000
MAX_CLUSTERS = MOST_SAMPLED_EDGES // 25  # Any more, and many would have no edge in the sample.


def multilevel(labelling: Labelling, graph: Graph, parts: int, seed: int) -> Phases[int]:
    """Returns how many edges are cut."""
    nodes, entries = graph.nodes, graph.csr.entries
    leading = min(max(MAX_CLUSTERS, 4 * CLUSTERS_PER_PART * parts), nodes)
    clusters = yield from cluster(labelling, graph, parts, leading, seed)

    wanted = max(entries // ENTRIES_PER_SAMPLED_EDGE, parts * SAMPLED_EDGES_PER_PART)
    edges = max(min(max(wanted, LEAST_SAMPLED_EDGES), MOST_SAMPLED_EDGES, entries // 2), 1)
    step = max(ceil_div(clusters.cut_entries // 2, edges), 1)
    sample = partial(_sample, leading, step, 2 * edges)
    yield from labelling.scan("sampling", sample, (2 * edges, 2), edges, {})

    split = partial(_split_clusters, clusters.count, leading, edges, parts, seed)
    found = yield from labelling.update(
        "METIS",
        split,
        part_dtype(parts),
        {"sizes": [nodes // parts] * parts},
        Memory(4 * nodes * graph.geometry.index_bytes + metis.peak_bytes(leading, 2 * edges)),
        2 * edges * metis.CORE_SECONDS_PER_ENTRY,
    )
    return (yield from refine(labelling, graph, found["sizes"]))


def _sample(
    leading: int,
    step: int,
    most_pairs: int,
    indptr: Indices,
    indices: Indices,
    first_node: int,
    labels: Indices,
    key: np.uint64,
) -> tuple[Indices, Found]:
    pairs = np.empty((min(most_pairs, len(indices)), 2), labels.dtype)
    found = sample_cut_edges(indptr, indices, first_node, labels, leading, step, key, pairs)
    return pairs[:found], {}


def _split_clusters(
    count: int,
    leading: int,
    most_edges: int,
    parts: int,
    seed: int,
    labels: Indices,
    sample: StoredArray,
) -> tuple[Labels, Found]:
    sizes, leading = count_labels(labels, count), min(leading, count)
    # The sample's size followed from an estimate, and the budget needs a bound.
    step = max(ceil_div(sum(sample.block_sizes()), most_edges), 1)
    pairs = np.concatenate([block[step - 1 :: step].copy() for block in sample.read_blocks()])
    keys = np.concatenate([pairs @ [leading, 1], pairs @ [1, leading]])
    del pairs
    keys, weights = np.unique(keys, return_counts=True)
    indptr = np.searchsorted(keys, np.arange(leading + 1) * leading)
    # The other clusters are small. They are dealt out evenly, and refining finds their places.
    cluster_parts = np.tile(np.arange(parts, dtype=part_dtype(parts)), ceil_div(count, parts))
    cluster_parts[:leading] = metis.part_graph(
        indptr,
        keys % leading,
        parts,
        seed,
        LARGEST_PART,
        vweights=sizes[:leading],
        eweights=weights,
    )
    node_parts = np.empty(len(labels), cluster_parts.dtype)
    relabel(labels, cluster_parts, node_parts)
    return node_parts, {"sizes": count_labels(node_parts, parts)}
