"""The hops bundle against SciPy, and against sums done by hand."""

import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.commands import Hopmill, digests, slabs_of
from tests.support.graphs import random_graph, read_csv_graph, real_folder, tiny_graph
from tests.support.oracle import assert_bundle_matches

DIRECTIONS = ("undirected", "in", "out")
OPERATORS = ("walk", "symmetric", "mean")


def as_settings(direction="undirected", **options):
    return {"csr.direction": direction} | {f"neighbor2seq.{k}": v for k, v in options.items()}


@pytest.mark.parametrize(
    ("turn", "name"), list(enumerate(["cora", "citeseer", "photo", "tolokers", "humloc"]))
)
def test_real_graphs_match_scipy_under_large_and_small_budgets(turn, name, tmp_path):
    """Each graph gets each direction and each operator. Between them they get every pair."""
    folder = real_folder(name)
    graph, large, small = read_csv_graph(folder), Hopmill(tmp_path / "a"), Hopmill(tmp_path / "b")
    chunks = {"store.chunk_bytes": "2MiB"}
    least = small.least_budget(folder, settings=chunks)
    for direction, operator in zip(DIRECTIONS, np.roll(OPERATORS, turn).tolist(), strict=True):
        chosen = chunks | as_settings(direction, operator=operator)
        large.run(folder, "--memory", "4GB", settings=chosen)
        assert_bundle_matches(large.bundle(name), graph, direction, operator)
        small.run(folder, "--memory", least, settings=chosen)
        assert digests(small.bundle(name)) == digests(large.bundle(name))


def test_a_tight_budget_narrows_the_slab_and_changes_no_byte(tmp_path):
    dataset, chunks = "synthetic:demo,nodes=100000,features=200", {"store.chunk_bytes": "1MiB"}
    large, small = Hopmill(tmp_path / "a"), Hopmill(tmp_path / "b")
    widths = []
    for hopmill, memory in ((large, "4GB"), (small, small.least_budget(dataset, settings=chunks))):
        options = ["--name", "toy", "--memory", memory]
        planned = hopmill.pipeline("plan", dataset, *options, settings=chunks)
        widths.append(planned["stages"]["neighbor2seq"]["slab_columns"])
        hopmill.run(dataset, *options, settings=chunks)
    assert widths[0] == 200
    assert widths[1] <= 48
    assert digests(small.bundle()) == digests(large.bundle())


@st.composite
def odd_graphs(draw):
    nodes = draw(st.integers(1, 90))
    graph = random_graph(
        seed=draw(st.integers(0, 1000)),
        nodes=nodes,
        edges=draw(st.sampled_from([0, 1, nodes // 2, 3 * nodes])),
        features=draw(st.sampled_from([1, 3, 8, 10, 16, 17, 50])),
        targets=draw(st.integers(1, nodes)),
    )
    hub = np.stack([np.full(nodes, draw(st.integers(0, nodes - 1))), np.arange(nodes)], axis=1)
    extras = {"hub": hub, "sink": hub[:, ::-1], "repeats": np.tile(graph.edges[:5], (60, 1))}
    chosen = draw(st.lists(st.sampled_from(sorted(extras)), unique=True))
    graph.edges = np.vstack([graph.edges, *(extras[name] for name in chosen)])
    return graph


@settings(max_examples=80)
@given(
    graph=odd_graphs(),
    options=st.fixed_dictionaries(
        {
            "direction": st.sampled_from(DIRECTIONS),
            "operator": st.sampled_from(OPERATORS),
            "self_loops": st.booleans(),
            "hops": st.sampled_from([3, 0, 1, 2, 5]),
            "rows": st.sampled_from(["split", "all"]),
        }
    ),
    chunk_bytes=st.sampled_from([1024, 4096, 1 << 24]),
    slabs=st.tuples(st.integers(1, 3), st.integers(1, 2)),
    store=st.fixed_dictionaries(
        {
            "store.lost_seconds": st.sampled_from([0, 60]),
            "store.keep_bytes": st.sampled_from([0, "1MB"]),
        }
    ),
    workers=st.integers(1, 3),
    order=st.sampled_from(["C", "F", None]),
)
def test_odd_graphs_match_scipy(graph, options, chunk_bytes, slabs, store, workers, order):
    with tempfile.TemporaryDirectory() as folder, slabs_of(*slabs):
        hopmill, raw = Hopmill(Path(folder) / "root"), Path(folder) / "toy"
        graph.write_binary(raw, order) if order else graph.write_csv(raw)
        chosen = as_settings(**options) | store | {"store.chunk_bytes": chunk_bytes}
        hopmill.run(raw, "--workers", workers, settings=chosen)
        assert_bundle_matches(hopmill.bundle(), graph, **options)


def first_hop(hopmill, graph, folder, **options):
    report = hopmill.run(graph.write_binary(folder / "toy"), settings=as_settings(**options))
    return report, np.load(hopmill.bundle() / "hop_1.npy")[:, 0]


def test_repeated_edges_and_self_loops_count_once(hopmill, tmp_path):
    graph = tiny_graph([(0, 1), (0, 1), (1, 0), (0, 0), (0, 0), (1, 2)], [1, 2, 4])
    report, hop = first_hop(hopmill, graph, tmp_path, operator="mean")
    csr = report["stages"]["csr"]
    assert (csr["entries"], csr["repeated_edges"], csr["self_loops"]) == (4, 2, 2)
    assert hop == pytest.approx([1.5, 7 / 3, 3])


@pytest.mark.parametrize(
    ("direction", "expected"),
    [("undirected", [1.5, 7 / 3, 3]), ("in", [1, 1.5, 3]), ("out", [1.5, 3, 4])],
)
def test_the_direction_applies_and_is_stated(hopmill, tmp_path, direction, expected):
    graph = tiny_graph([(0, 1), (1, 2)], [1, 2, 4])
    _, hop = first_hop(hopmill, graph, tmp_path, direction=direction, operator="mean")
    assert hop == pytest.approx(expected)
    manifest = json.loads((hopmill.bundle() / "manifest.json").read_text())
    plan = hopmill.pipeline("plan", "toy", settings=as_settings(direction))
    assert manifest["settings"]["csr.direction"] == plan["settings"]["csr.direction"] == direction


def test_products_stores_each_edge_once_so_every_direction_is_undirected(hopmill, graph):
    graph.write_csv(hopmill.root / "ogbn-products" / "raw" / "products")
    hopmill.run("ogbn-products", settings={"csr.direction": "in"})
    assert_bundle_matches(hopmill.bundle("ogbn-products"), graph, "undirected", hops=7)


@pytest.mark.parametrize("edges", [[(0, 1)], []])
def test_an_isolated_node_keeps_its_features(hopmill, tmp_path, edges):
    first_hop(hopmill, tiny_graph(edges, [1, 2, 3, 4, 5]), tmp_path)
    for hop in range(4):
        assert np.load(hopmill.bundle() / f"hop_{hop}.npy")[2:, 0].tolist() == [3, 4, 5]


def test_half_precision_features_are_not_summed_in_half_precision(hopmill, tmp_path):
    star = tiny_graph([(0, leaf) for leaf in range(1, 5001)], np.ones(5001, np.float16))
    assert first_hop(hopmill, star, tmp_path, operator="mean")[1][0] == 1


def test_overflow_names_the_hop_and_the_other_operators(hopmill, tmp_path):
    clique = tiny_graph(list(itertools.combinations(range(20), 2)), np.full(20, 1e36, np.float32))
    message = hopmill.run(clique.write_binary(tmp_path / "toy"), status=2)
    assert "Hop 2 of node 0" in message
    assert "symmetric or mean" in message
    assert not hopmill.bundle().exists()
    hopmill.run("toy", settings={"neighbor2seq.operator": "mean"})
    assert_bundle_matches(hopmill.bundle(), clique, operator="mean")


def test_hops_are_computed_only_where_the_targets_need_them(hopmill, tmp_path, monkeypatch):
    from pipeline.stages.neighbor2seq import step

    path = tiny_graph([(node, node + 1) for node in range(99)], np.arange(100))
    path.splits = {"train": [0], "valid": [], "test": []}
    computed, propagate = [], step.propagate

    def spy(indptr, indices, nodes, *rest):
        computed.extend(nodes)
        return propagate(indptr, indices, nodes, *rest)

    monkeypatch.setattr(step, "propagate", spy)
    hopmill.run(path.write_binary(tmp_path / "toy"))
    assert_bundle_matches(hopmill.bundle(), path)
    assert sorted(computed) == sorted([0, 1, 2, 0, 1, 0, 0, 1, 0])  # And the mass.
