"""In inductive mode, nothing about a validation or a test node reaches training."""

import copy

import numpy as np
import pytest
import torch

from hopmill.bundle import Bundle, Split
from tests.support.commands import Hopmill
from tests.support.graphs import Graph, random_graph
from tests.support.oracle import adjacency, assert_subgraphs_match, transition
from tests.support.tables import Tables, by_id, ids_of
from tests.test_batches import subgraph_batches

INDUCTIVE = {"inductive": True}


@pytest.fixture
def graph():
    graph = random_graph(0, nodes=150, edges=900, features=20)
    order = np.random.default_rng(0).permutation(140)
    graph.splits = {"train": order[:80], "valid": order[80:110], "test": order[110:]}
    return graph


def training_graph(graph):
    train = np.sort(graph.splits["train"])
    edges = np.searchsorted(train, graph.edges[np.isin(graph.edges, train).all(axis=1)])
    splits = {"train": np.arange(len(train)), "valid": [], "test": []}
    return Graph(edges, graph.features[train], graph.labels[train], splits)


@pytest.mark.parametrize(("direction", "rows"), [("undirected", "split"), ("in", "all")])
def test_training_rows_are_of_the_subgraph_and_others_of_the_whole(
    hopmill, graph, toy, direction, rows
):
    chosen = {
        "csr.direction": direction,
        "neighbor2seq.rows": rows,
        "neighbor2seq.operator": "symmetric",
    }
    hopmill.run(Tables.of(graph).write(toy), settings=INDUCTIVE | chosen)
    ids, codes = ids_of(graph), graph.split_codes
    others = np.flatnonzero((codes > 1) | (codes == 0) & (rows == "all"))
    assert len(by_id(hopmill.bundle(), "split")) == 80 + len(others)
    for own, nodes, wanted in (
        (training_graph(graph), np.arange(80), ids[codes == 1]),
        (graph, others, ids[others]),
    ):
        matrix = adjacency(own, direction)
        step = transition(matrix, "symmetric", self_loops=True)
        hop_3, degree = (by_id(hopmill.bundle(), name).loc[wanted] for name in ("hop_3", "degree"))
        np.testing.assert_allclose(hop_3, (step @ step @ step @ own.features)[nodes], atol=1e-5)
        np.testing.assert_array_equal(degree[0], matrix.sum(axis=1)[nodes])


@pytest.mark.parametrize("direction", ["undirected", "out"])
def test_a_subgraphs_bundle_has_both_graphs(subgraphs, graph, raw, tmp_path, direction):
    subgraphs.run(raw, settings=INDUCTIVE | {"csr.direction": direction})
    assert_subgraphs_match(subgraphs.bundle(), graph)
    (second := tmp_path / "second").mkdir()
    for path in subgraphs.bundle().glob("train_*"):
        (second / path.name.removeprefix("train_")).symlink_to(path)
    assert_subgraphs_match(second, training_graph(graph))


def changed_outside_training(graph):
    other, rng = copy.deepcopy(graph), np.random.default_rng(1)
    outside = np.flatnonzero(graph.split_codes != 1)
    other.features[outside] = 100 * rng.standard_normal((len(outside), 20))
    kept = graph.edges[~np.isin(graph.edges, outside).any(axis=1)]
    added = np.stack([rng.choice(outside, 2000), rng.integers(graph.nodes, size=2000)], axis=1)
    other.edges = np.vstack([added[:1000], kept, added[1000:, ::-1]])
    return other


@pytest.mark.parametrize("inductive", [True, False])
def test_other_nodes_change_no_training_row_batch_or_weight(graph, tmp_path, inductive):
    chosen = {
        "inductive": inductive,
        "ingest.edge_counts": True,
        "ingest.missing_features": "mean",
        "partition.method": "multilevel",
    }
    graph.features[::7, 0] = np.nan
    seen = []
    for name, version in {"a": graph, "b": changed_outside_training(graph)}.items():
        hopmill = Hopmill(tmp_path / name)
        raw = Tables.of(version).write(tmp_path / f"raw-{name}" / "toy")
        hopmill.run(raw, "--stage", "neighbor2seq", "--stage", "ppr", settings=chosen)
        hops = Bundle(hopmill.bundle())
        rows = hops.labelled_rows(Split.TRAIN)
        found = {
            file: hops.array(file)[rows].tobytes()
            for file in ("hop_0", "hop_3", "hop_mass", "degree")
        }

        bundle = Bundle(hopmill.bundle().with_name("subgraphs")).for_training()
        for sampler in ("ppr", "cluster", "neighbor", "full"):
            source = subgraph_batches(bundle, sampler=sampler, fanout=3, sampled_hops=2)
            batches = source(bundle.labelled_rows(Split.TRAIN), 32, np.random.default_rng(0))
            found[sampler] = [tensor.tolist() for batch in batches for tensor in batch.tensors]
        for model in ("conv", "seignn"):
            run = tmp_path / name / model
            hopmill.trainer("fit", "--model", model, "--out", run, settings={"epochs": 1})
            weights = torch.load(run / "seed-0" / "checkpoint.pt")["weights"]
            found[model] = [tensor.tolist() for tensor in weights.values()]
        seen.append(found)
    for key in seen[0]:
        assert (seen[0][key] == seen[1][key]) == inductive, key


def test_there_must_be_training_nodes(hopmill, graph, toy):
    graph.splits["train"] = []
    assert "inductive=false" in hopmill.run(graph.write_csv(toy), settings=INDUCTIVE, status=2)
