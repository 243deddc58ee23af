"""Subgraph batches against SciPy."""

import tracemalloc

import numpy as np
import pytest
import torch
from scipy import sparse

from hopmill.bundle import Bundle
from tests.support.commands import Hopmill
from tests.support.graphs import random_graph, tiny_graph
from tests.support.oracle import adjacency, transition, with_coarse_nodes
from trainer.data import graph as graph_module
from trainer.data.graph import Graph
from trainer.data.subgraph_inputs import SubgraphLoader, SubgraphSettings
from trainer.models.adjacency import Adjacency


@pytest.fixture(scope="module", params=[True, False], ids=["coarse", "plain"])
def built(request, tmp_path_factory):
    folder, graph = tmp_path_factory.mktemp("batches"), random_graph(0, 400, 900, 5, targets=90)
    graph.edges = np.vstack([graph.edges, [(7, node) for node in range(0, 400, 2)]])
    hopmill, chosen = Hopmill(folder / "root", "ppr"), {"coarsen.enabled": request.param}
    hopmill.run(graph.write_binary(folder / "toy"), settings=chosen | {"ppr.top_k": 6})
    bundle = Bundle(hopmill.bundle())
    return bundle, graph, with_coarse_nodes(graph, bundle.array("part") if request.param else None)


def subgraph_batches(bundle, **settings):
    return SubgraphLoader(bundle, lambda *x: x, torch.device("cpu"), SubgraphSettings(**settings))


def nodes_of(batch, bundle):
    """Features are random, so they tell the nodes apart."""
    known = np.vstack([bundle.array("features"), bundle.array("coarse_features")])
    index = {row.tobytes(): node for node, row in enumerate(known)}
    return np.array([index[row.tobytes()] for row in batch.tensors[0].numpy()])


@pytest.mark.parametrize(("seed", "loading"), [(None, "auto"), (0, "foreground"), (0, "device")])
@pytest.mark.parametrize("sampler", ["ppr", "cluster", "neighbor", "full"])
def test_each_batch_is_the_induced_subgraph(built, sampler, seed, loading, monkeypatch):
    monkeypatch.setattr(graph_module, "PIECE_ENTRIES", 37)  # Pieces end inside rows.
    monkeypatch.setattr(graph_module, "DEVICE_PIECE_ENTRIES", 37)
    monkeypatch.setattr(graph_module, "PADDED_FROM", 1000)
    if seed is not None:
        monkeypatch.setattr(graph_module, "MAX_FILTER_SIZE", 64)  # Nodes share their low bits.
    bundle, graph, matrix = built
    rows, part, covered = np.arange(5, 90), bundle.array("part"), []
    rng = None if seed is None else np.random.default_rng(seed)
    batches = subgraph_batches(bundle, sampler=sampler, fanout=3, sampled_hops=1, loading=loading)
    for batch in batches(rows, 20, rng):
        _, is_coarse, places, indptr, indices = (x.numpy() for x in batch.tensors)
        nodes, targets = nodes_of(batch, bundle), bundle.array("node_index")[batch.rows]
        np.testing.assert_array_equal(nodes[places], targets)
        np.testing.assert_array_equal(batch.labels, graph.labels[targets, 0])
        np.testing.assert_array_equal(is_coarse, nodes >= graph.nodes)
        assert is_coarse.any() == (matrix.shape[0] > graph.nodes)
        expected = transition(matrix[nodes][:, nodes], "symmetric", self_loops=True)
        weights = Adjacency.of(*batch.tensors[3:], batch.tensors[1], torch.ones(())).weights
        found = sparse.csr_array((weights, indices, indptr), shape=expected.shape)
        np.testing.assert_allclose(found.toarray(), expected.toarray(), rtol=1e-6)

        real = set(nodes[~is_coarse])
        if sampler == "ppr":
            assert set(nodes) == {*targets, *bundle.array("ppr_nodes")[batch.rows].ravel()} - {-1}
        elif sampler == "cluster":
            assert real == set(np.flatnonzero(np.isin(part, part[list(real)])))
            assert len(real) <= 20 * 6
        elif sampler == "neighbor":
            around = adjacency(graph, "undirected")[targets]
            assert real <= {*targets, *around.indices}
            assert len(real) <= 4 * len(targets)
            assert (around[:, list(real)].sum(axis=1) >= np.minimum(around.sum(axis=1), 3)).all()
        else:
            assert len(nodes) == matrix.shape[0]
        covered += batch.rows.tolist()
    assert sorted(covered) == rows.tolist()


@pytest.mark.parametrize("sampler", ["ppr", "cluster", "neighbor"])
def test_batches_are_fixed_without_a_generator_and_vary_with_one(built, sampler):
    def first(rng):
        batches = subgraph_batches(built[0], sampler=sampler, fanout=2, sampled_hops=2)
        return next(batches(np.arange(90), 20, rng)).tensors[0]

    assert torch.equal(first(None), first(None))
    assert not torch.equal(*(first(np.random.default_rng(seed)) for seed in (0, 1)))


def test_padding_adds_only_nodes_without_edges(built, monkeypatch):
    def subgraph():
        return Graph(built[0]).subgraph(np.array([9, 7]), np.arange(0, built[2].shape[0], 3))

    *exact, indptr, indices = subgraph()
    monkeypatch.setattr(graph_module, "PADDED_FROM", 0)
    *padded, padded_indptr, padded_indices = subgraph()
    count = len(indptr) - 1
    assert len(padded[0]) == 192 > count
    torch.testing.assert_close([each[:count] for each in padded], exact)
    assert not padded[1][count:].any()
    assert padded_indptr.diff().tolist() == indptr.diff().tolist() + [1] * (192 - count)
    assert padded_indices.tolist() == [*indices.tolist(), *range(count, 192)]


def test_a_hub_costs_a_batch_no_memory(subgraphs, tmp_path, monkeypatch):
    leaves = 300_000
    star = tiny_graph(np.stack([np.zeros(leaves), 1 + np.arange(leaves)], 1), np.ones(leaves + 1))
    star.splits = {"train": [0], "valid": [1], "test": []}
    chosen = {"partition.parts": 1, "store.chunk_bytes": "16MiB"}
    subgraphs.run(star.write_binary(tmp_path / "toy"), settings=chosen)
    monkeypatch.setattr(graph_module, "PIECE_ENTRIES", 2000)
    monkeypatch.setattr(graph_module, "MAX_FILTER_SIZE", 4096)
    graph = Graph(Bundle(subgraphs.bundle()))
    tracemalloc.start()
    *_, indptr, _ = graph.subgraph(np.array([0]), np.array([5, 299_999]))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert indptr.tolist() == [0, 3, 5, 7]
    assert peak_bytes < leaves  # Under one byte a neighbour.
