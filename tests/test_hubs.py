"""Stars and isolated nodes: the budget that a refusal names is enough, and ppr's work is linear."""

import re
from collections import defaultdict, deque

import numpy as np
import pytest
from scipy import sparse

from pipeline.kernels import ppr as kernels
from pipeline.stages.ppr import PprSettings, load_graph, top_lists
from tests.support.graphs import random_graph

NODES = 260_000
DEFAULTS = PprSettings(top_k=32, alpha=0.15, epsilon=1e-4, rows="all")
CHOSEN = {
    "store.chunk_bytes": "256KiB",
    "neighbor2seq.hops": 1,
    "partition.parts": 2,
    "partition.method": "multilevel",
    "ppr.epsilon": 0.01,
}


@pytest.fixture
def star(toy):
    graph = random_graph(0, nodes=NODES, edges=NODES, features=16, targets=9)
    graph.edges = np.stack([np.zeros(NODES, int), np.arange(NODES)], axis=1)
    return graph.write_binary(toy, compressed=False)


@pytest.mark.parametrize("stage", ["neighbor2seq", "ppr"])
def test_a_hub_needs_no_more_than_was_named_and_is_refused_once(hopmill, star, monkeypatch, stage):
    # Beside what ingest and METIS need for any graph, so small a hub would not show.
    hopmill.run(star, "--stage", "ingest", settings=CHOSEN)
    monkeypatch.setattr("pipeline.metis.peak_bytes", lambda *_: 0)

    def run(budget, status):
        options = ["--stage", stage, "--memory", budget, "--workers", 1]
        return hopmill.run(star, *options, settings=CHOSEN, status=status)

    named = re.search(r"works is --memory (\d+)MB\. .* (\d+MB) is enough", run("1MB", status=2))
    again = re.search(r"works is --memory (\d+)MB", run(named[2], status=2))[1]
    assert {path.parent.name for path in hopmill.store().glob("*/build.json")} == {"csr", "ingest"}
    assert int(again) <= int(named[1])
    run(f"{again}MB", status=0)


def coarsened(folder, nodes, edges, parts):
    """Part p is the nodes that are p modulo `parts`. No coarse nodes are joined."""
    ends = np.reshape(edges, (-1, 2)).astype(int).T
    matrix = sparse.coo_array((np.ones(ends.shape[1]), ends), shape=(nodes, nodes))
    matrix = (matrix + matrix.T).tocsr()
    matrix.sort_indices()
    arrays = {
        "indptr": matrix.indptr.astype(np.int64),
        "indices": matrix.indices.astype(np.int32),
        "part": np.arange(nodes, dtype=np.int32) % parts,
        "coarse_edges": np.empty((0, 2), np.int32),
        "coarse_features": np.empty((parts, 1)),
    }
    folder.mkdir(exist_ok=True)
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    return load_graph(folder)


def work_of(monkeypatch, graph, targets):
    """How many times a node is looked up, and the slots of the table that were set aside."""
    work, top_scores = [], kernels.top_scores
    with monkeypatch.context() as patch:
        patch.setattr(
            kernels, "top_scores", lambda *a: work.extend([top_scores(*a), len(a[1].table)])
        )
        top_lists(graph, np.asarray(targets), DEFAULTS)
    return work


def test_a_larger_hub_costs_a_unit_no_more_work_and_no_more_memory(tmp_path, monkeypatch):
    work = []
    for nodes in (100_000, 400_000):
        edges = np.stack([np.zeros(nodes - 1), np.arange(1, nodes)], axis=1)
        work.append(
            work_of(monkeypatch, coarsened(tmp_path / str(nodes), nodes, edges, 2), [0, 1, 3])
        )
    assert work[0] == work[1]
    assert work[0][0] == DEFAULTS.top_k + 2


@pytest.mark.parametrize("leaves", [0, 1999])
def test_isolated_nodes_and_leaves_share_their_pushes(tmp_path, monkeypatch, leaves):
    graph = coarsened(tmp_path, 2000, [(0, leaf + 1) for leaf in range(leaves)], 2)
    one_a_part = work_of(monkeypatch, graph, [1, 2])
    assert work_of(monkeypatch, graph, range(1, 2000)) == one_a_part
    assert one_a_part[0] > 2000


def test_a_part_is_looked_up_once_however_often_it_is_pushed(tmp_path, monkeypatch):
    graph = coarsened(tmp_path, 1000, [(0, 1)], 1)
    assert 1000 < work_of(monkeypatch, graph, [0])[0] < 1200


def pushed_plainly(neighbours, target, alpha, epsilon):
    scores, residuals, queue = defaultdict(float), defaultdict(float, {target: 1}), deque([target])
    while queue:
        residual = residuals.pop(node := queue.popleft())
        scores[node] += alpha * residual
        for other in neighbours[node]:
            before = residuals[other]
            residuals[other] += (1 - alpha) * residual / len(neighbours[node])
            if before < epsilon * len(neighbours[other]) <= residuals[other]:
                queue.append(other)
    return {n: np.float32(scores[n] + alpha * residuals[n]) for n in {*scores, *residuals}}


@pytest.mark.parametrize("epsilon", [0.02, 1e-3])
def test_no_shortcut_changes_the_lists_of_a_plain_push(tmp_path, epsilon):
    """A hub with leaves, twins of two edges, a path and isolated nodes, in three parts."""
    edges = [(0, leaf) for leaf in range(1, 300)] + [(300, leaf) for leaf in range(280, 300)]
    edges += [(node, node + 1) for node in range(300, 320)]
    neighbours = defaultdict(list)
    for node, other in [*edges, *((node, 400 + node % 3) for node in range(400))]:
        neighbours[node].append(other)
        neighbours[other].append(node)
    neighbours = {node: sorted(others) for node, others in neighbours.items()}
    settings, targets = DEFAULTS.model_copy(update={"epsilon": epsilon}), np.r_[:9, 270:350]
    lists = top_lists(coarsened(tmp_path, 400, edges, 3), targets, settings)
    for target, nodes, scores in zip(targets.tolist(), *lists, strict=True):
        expected = pushed_plainly(neighbours, target, settings.alpha, epsilon)
        best = sorted(expected, key=lambda node: (-expected[node], node))[: settings.top_k]
        assert nodes[nodes >= 0].tolist() == best
        np.testing.assert_allclose(scores[: len(best)], [expected[n] for n in best], rtol=1e-6)
