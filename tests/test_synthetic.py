import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from pipeline.sources.synthetic import SyntheticSource
from tests.support.graphs import Graph
from tests.support.oracle import adjacency, transition


def tables(dataset):
    graph = SyntheticSource(dataset).graph
    return [graph.edges, *graph.features, graph.labels, *graph.split.values()]


def whole(table):
    return table.read(0, 10**9)


@pytest.fixture(scope="module")
def graph():
    edges, features, labels, *splits = map(whole, tables("synthetic:demo,nodes=100000"))
    splits = dict(zip(("train", "valid", "test"), (s[:, 0] for s in splits), strict=True))
    return Graph(edges, features, labels, splits)


def test_a_block_depends_on_the_seed_and_not_on_where_blocks_end():
    dataset = "synthetic:demo,nodes=500,targets=300"
    for table, other in zip(tables(dataset), tables(f"{dataset},seed=1"), strict=True):
        blocks = [table.read(start, start + 37) for start in reversed(range(0, table.rows, 37))]
        np.testing.assert_array_equal(np.vstack(blocks[::-1]), whole(table))
        assert not np.array_equal(whole(table), whole(other), equal_nan=True)


@pytest.mark.parametrize("nodes", [1, 2, 3, 5, 64, 65, 1000])
def test_the_split_holds_each_target_once_and_only_targets_have_labels(nodes):
    targets = (nodes + 1) // 2
    edges, _, labels, *splits = map(
        whole, tables(f"synthetic:demo,nodes={nodes},targets={targets}")
    )
    assert sorted(np.vstack(splits)[:, 0]) == np.flatnonzero(~np.isnan(labels)).tolist()
    assert sum(map(len, splits)) == targets
    assert 0 <= edges.min() <= edges.max() < nodes


def test_a_preset_has_its_datasets_counts():
    graph = SyntheticSource("synthetic:papers100M,features=16").graph
    assert (graph.shape.nodes, graph.shape.edges) == (111_059_956, 1_615_685_872)
    assert [table.rows for table in graph.split.values()] == [1_207_179, 125_265, 214_338]
    last = graph.edges.read(graph.shape.edges - 1000, graph.shape.edges + 5)
    assert len(last) == 1000
    assert 10**8 < last.max() < graph.shape.nodes


def test_degrees_have_a_power_law_tail(graph):
    degrees = np.bincount(graph.edges.ravel())
    low, high = (np.mean(degrees >= least) for least in (30, 150))
    assert 1 + np.log(low / high) / np.log(5) == pytest.approx(2.5, abs=0.3)


def test_ids_tell_nothing_of_degree_or_community(graph):
    ids = np.arange(graph.nodes)
    degrees, labels = np.bincount(graph.edges.ravel(), minlength=graph.nodes), graph.labels[:, 0]
    assert abs(np.corrcoef(ids, degrees)[0, 1]) < 0.02
    assert np.mean(labels[1:] == labels[:-1]) == pytest.approx(1 / 8, abs=0.01)
    assert np.mean(labels == ids % 8) == pytest.approx(1 / 8, abs=0.01)
    assert np.mean(labels[graph.edges[:, 0]] == labels[graph.edges[:, 1]]) > 0.6


def test_neighbours_predict_a_label_better_than_a_nodes_own_features(graph):
    def accuracy(inputs):
        train, test, labels = graph.splits["train"], graph.splits["test"], graph.labels[:, 0]
        model = LogisticRegression().fit(inputs[train], labels[train])
        return model.score(inputs[test], labels[test])

    neighbours = transition(adjacency(graph, "undirected"), "mean", False) @ graph.features
    assert 0.25 < accuracy(graph.features) < accuracy(neighbours) - 0.2


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ("synthetic:product", "Did you mean products?"),
        ("synthetic:demo,node=5", "Did you mean nodes?"),
        ("synthetic:demo,nodes=0", "nodes cannot be"),
        ("synthetic:demo,nodes=5,targets=6", "6 targets but 5 nodes"),
    ],
)
def test_a_bad_description_is_explained(hopmill, dataset, message):
    assert message in hopmill.run(dataset, status=2)


def test_generate_writes_over_nothing(hopmill, raw):
    result = hopmill.invoke("pipeline", "generate", "synthetic:demo", raw, status=2)
    assert "is not empty" in result.stderr
