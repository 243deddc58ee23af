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


def with_coarse_nodes(graph, part):
    """The explicit undirected graph, with node n + c for part c unless `part` is None."""
    matrix = adjacency(graph, "undirected")
    if part is None:
        return matrix
    members = sparse.coo_array((np.ones(len(part)), (np.arange(len(part)), part))).tocsr()
    joined = (members.T @ matrix @ members).toarray() > 0
    np.fill_diagonal(joined, False)
    return sparse.block_array([[matrix, members], [members.T, joined.astype(float)]]).tocsr()


def exact_ppr(matrix, targets, alpha):
    """Row i solves p = alpha e_i + (1 - alpha) A D^-1 p, where an isolated node keeps its score."""
    dense = matrix.toarray()
    dense += np.diag(dense.sum(axis=0) == 0)
    identity = np.eye(len(dense))
    return np.linalg.solve(
        identity - (1 - alpha) * dense / dense.sum(axis=0), alpha * identity[:, targets]
    ).T


def assert_subgraphs_match(bundle, graph, alpha=0.15, epsilon=1e-4, coarse=True):
    def load(name):
        return np.load(bundle / f"{name}.npy", allow_pickle=False)

    plain, part, targets = adjacency(graph, "undirected"), load("part"), load("node_index")
    plain.sort_indices()
    np.testing.assert_array_equal(load("indptr"), plain.indptr)
    np.testing.assert_array_equal(load("indices"), plain.indices)
    np.testing.assert_array_equal(load("features"), graph.features.astype(np.float32))
    np.testing.assert_array_equal(load("degree"), np.diff(plain.indptr)[targets])
    np.testing.assert_array_equal(load("split"), graph.split_codes[targets])
    assert load("indptr").dtype == np.int64
    assert np.bincount(part).all()

    matrix = with_coarse_nodes(graph, part if coarse else None)
    pairs = np.argwhere(np.triu(matrix[graph.nodes :, graph.nodes :].toarray()))
    np.testing.assert_array_equal(load("coarse_edges"), pairs)
    means = [
        graph.features[part == c].mean(0, dtype=float) for c in range(matrix.shape[0] - graph.nodes)
    ]
    means = np.reshape(means, (-1, graph.features.shape[1]))
    np.testing.assert_allclose(load("coarse_features"), means, rtol=1e-6, atol=1e-9)

    slack, rounding = epsilon * matrix.sum(axis=1), 1e-7
    for nodes, scores, exact in zip(
        load("ppr_nodes"), load("ppr_scores"), exact_ppr(matrix, targets, alpha), strict=True
    ):
        listed = nodes[nodes >= 0]
        assert (nodes[len(listed) :] == -1).all()
        assert not scores[len(listed) :].any()
        assert len(set(listed)) == len(listed) > 0
        assert (np.diff(scores) <= 0).all()
        shortfall = exact[listed] - scores[: len(listed)]
        assert (exact[listed] > 0).all()
        assert (shortfall >= -rounding).all()
        assert (shortfall <= slack[listed] + rounding).all()
        # No node that was left out can be better than the last by more than the bound.
        assert (np.delete(exact - slack, listed) <= scores[-1] + rounding).all()
