"""The hops by SciPy, in float64 and in memory. It shares no code with the pipeline."""

import json

import numpy as np
from scipy import sparse


def adjacency(graph, direction):
    sources, targets = graph.edges[graph.edges[:, 0] != graph.edges[:, 1]].T
    shape = (graph.nodes, graph.nodes)
    out = sparse.coo_array((np.ones(len(sources)), (sources, targets)), shape=shape)
    matrix = {"out": out, "in": out.T, "undirected": out + out.T}[direction]
    return (matrix.tocsr() > 0).astype(np.float64)


def transition(matrix, operator, self_loops):
    if self_loops:
        matrix = matrix + sparse.eye_array(matrix.shape[0])
    inverse = np.array([1 / total if total else 0 for total in matrix.sum(axis=1)], float)
    root = sparse.diags_array(np.sqrt(inverse))
    return {
        "walk": matrix,
        "symmetric": root @ matrix @ root,
        "mean": sparse.diags_array(inverse) @ matrix,
    }[operator]


def assert_bundle_matches(
    bundle, graph, direction="undirected", operator="walk", self_loops=True, hops=3, rows="split"
):
    def load(name):
        return np.load(bundle / f"{name}.npy", allow_pickle=False)

    nodes = load("node_index")
    expected = np.arange(graph.nodes) if rows == "all" else np.flatnonzero(graph.split_codes)
    np.testing.assert_array_equal(np.sort(nodes), expected)
    np.testing.assert_array_equal(load("split"), graph.split_codes[nodes])
    labels = np.nan_to_num(graph.labels, nan=-1)[nodes]
    if labels.shape[1] == 1:
        names = np.array([*json.loads((bundle / "manifest.json").read_text())["classes"], -1])
        np.testing.assert_array_equal(names[load("labels")], labels[:, 0])
    else:
        np.testing.assert_array_equal(load("labels"), labels)
    matrix = adjacency(graph, direction)
    np.testing.assert_array_equal(load("degree"), matrix.sum(axis=1)[nodes])

    step = transition(matrix, operator, self_loops)
    exact = np.hstack([graph.features.astype(np.float64), np.ones((graph.nodes, 1))])
    # A sum's rounding error scales with its terms' sizes, not with what is left after they cancel.
    sizes, is_signed = np.abs(exact), (exact < 0).any()
    assert not (bundle / f"hop_{hops + 1}.npy").exists()
    assert load("hop_mass").shape == (len(nodes), hops + 1)
    for hop in range(hops + 1):
        if hop:
            exact = step @ exact
            sizes = step @ sizes if is_signed else exact
        stored = np.hstack([load(f"hop_{hop}"), load("hop_mass")[:, [hop]]])
        assert stored.dtype == np.float32
        assert (np.abs(stored - exact[nodes]) <= 3e-6 * sizes[nodes]).all(), f"hop {hop} is wrong"
