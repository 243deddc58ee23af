"""How an undirected graph's pairs were written must not reach the statistics of its edges."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from pipeline.stages.ingest import direction
from tests.support import event_logs
from tests.support.bank import features_of
from tests.support.commands import Hopmill
from tests.support.event_logs import Log, swept

NODES = 40
SETTINGS = {"store.chunk_bytes": 4096, "neighbor2seq.label_hops": 0}


@pytest.fixture
def hopmill(tmp_path):
    return Hopmill(tmp_path / "root", is_plain=False)


def random_pairs(count=300):
    rng = np.random.default_rng(0)
    sources = rng.integers(NODES, size=count)
    return np.column_stack([sources, (sources + rng.integers(1, NODES, count)) % NODES])


def in_order(pairs, ranks):
    return np.where((ranks[pairs[:, 0]] < ranks[pairs[:, 1]])[:, None], pairs, pairs[:, ::-1])


ORDERED = in_order(random_pairs(), np.arange(NODES))


def write(folder, pairs, description=""):
    """The nodes are sorted by label."""
    folder.mkdir()
    ids = np.arange(NODES)
    nodes = pd.DataFrame({"id": ids, "x": np.cos(ids), "label": ids >= NODES // 2})
    nodes.to_csv(folder / "nodes.csv", index=False)
    edges = pd.DataFrame(pairs, columns=["source", "target"]).assign(amount=pairs.sum(axis=1) % 7)
    edges.to_csv(folder / "edges.csv", index=False)
    if description:
        (folder / "dataset.yaml").write_text(description)
    return folder


def assert_counts(bundle, outgoing, incoming):
    found = features_of(bundle).loc[map(str, range(NODES))]
    for name, ends in {"edges.out.count": outgoing, "edges.in.count": incoming}.items():
        expected = np.arcsinh(np.bincount(ends.ravel(), minlength=NODES))
        np.testing.assert_allclose(found[name], expected, rtol=1e-6)


@pytest.mark.parametrize("inductive", [False, True])
@pytest.mark.parametrize(
    "ranks", [np.arange(NODES), np.random.default_rng(1).permutation(NODES)], ids=["id", "hidden"]
)
def test_pairs_listed_once_give_what_they_give_listed_both_ways(
    hopmill, tmp_path, ranks, inductive
):
    pairs = in_order(random_pairs(), ranks)
    reports = [
        hopmill.run(write(tmp_path / name, its), settings=SETTINGS | {"inductive": inductive})
        for name, its in {"once": pairs, "twice": np.vstack([pairs, pairs[:, ::-1]])}.items()
    ]
    once, twice = (features_of(hopmill.bundle(name)) for name in ("once", "twice"))
    pd.testing.assert_frame_equal(once, twice)
    assert ["order" in each["stages"]["ingest"]["reading"] for each in reports] == [True, False]


@pytest.mark.parametrize(
    ("pairs", "description", "is_directed"),
    [
        (random_pairs(), "", True),
        (ORDERED, "", False),
        (ORDERED, "edges: {directed_statistics: true}", True),
        (random_pairs(), "edges: {directed_statistics: false}", False),
        (random_pairs(), "settings: {ingest: {undirected_edges: true}}", False),
        (np.vstack([ORDERED, random_pairs()[:20] // 2 * 2 + [1, 0]]), "", False),  # Added later.
        (np.vstack([ORDERED, ORDERED[:20, ::-1]]), "", True),  # Answers.
        (np.tile(np.arange(NODES).reshape(-1, 2), (2, 1)), "", False),  # Couples.
        (ORDERED[:20], "", True),
    ],
)
def test_what_decides_whether_in_and_out_differ(hopmill, toy, pairs, description, is_directed):
    hopmill.run(write(toy, pairs, description), settings=SETTINGS)
    assert_counts(hopmill.bundle(), *(pairs.T if is_directed else (pairs, pairs)))


def test_a_key_keeps_its_direction(hopmill, toy):
    description = "relations: {edges: {files: nodes.csv, source: id, target: referrer}}"
    nodes = pd.read_csv(write(toy, ORDERED, description) / "nodes.csv")
    nodes.assign(referrer=nodes.id // 2).to_csv(toy / "nodes.csv", index=False)
    (toy / "edges.csv").unlink()
    hopmill.run(toy, settings=SETTINGS)
    assert_counts(hopmill.bundle(), nodes.id.to_numpy(), nodes.id.to_numpy() // 2)


def test_the_next_export_is_counted_as_the_runs_was(hopmill, tmp_path):
    hopmill.run(write(tmp_path / "first", ORDERED), settings=SETTINGS)
    run = hopmill.trainer("fit", "--model", "sgc", settings={"epochs": 1})["run"]
    hopmill.run(later := write(tmp_path / "later", random_pairs()), settings=SETTINGS)
    arguments = "evaluate", run, "--bundle", hopmill.bundle("later")
    assert "it counts other edges in" in hopmill.invoke("trainer", *arguments, status=2).stderr
    hopmill.run(later, "--like", run, settings={"store.chunk_bytes": 4096})
    assert_counts(hopmill.bundle("later"), ORDERED, ORDERED)


def test_timed_pairs_listed_once_give_what_they_give_listed_both_ways(
    hopmill, tmp_path, monkeypatch
):
    monkeypatch.setitem(event_logs.COUNTS, "user", 20)
    log = Log.random(0, ["pays"], edges=200, rows=40).with_users()
    pays = log.relations["pays"].query("source < target")
    turned = pays.rename(columns={"source": "target", "target": "source"})
    settings = {"store.chunk_bytes": 2048, "neighbor2seq.half_lives": "4d"}
    for name, edges in {"once": pays, "twice": pd.concat([pays, turned])}.items():
        raw = log.changed(lambda _, edges=edges: edges).write(tmp_path / name)
        hopmill.run(raw, settings=settings)
    once, twice = (swept(hopmill.bundle(name))["hop_0.npy"] for name in ("once", "twice"))
    np.testing.assert_allclose(once, twice, atol=1e-6)
    hopmill.invoke("pipeline", "verify", "--dataset", tmp_path / "once")


@given(
    seed=st.integers(0, 10_000),
    turned=st.integers(0, 3),
    pieces=st.integers(1, 9),
    most=st.sampled_from([30, 100, 1000]),
)
def test_the_search_agrees_with_scipy_or_errs_on_the_safe_side(seed, turned, pieces, most):
    rng = np.random.default_rng(seed)
    pairs = in_order(rng.integers(NODES, size=(200, 2)), rng.permutation(NODES))
    pairs[:turned] = pairs[:turned, ::-1]
    matrix = coo_array((np.ones(len(pairs)), pairs.T), (NODES, NODES))
    has_none = connected_components(matrix, connection="strong")[0] == NODES
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(direction, "MOST_SEARCHED_EDGES", most)
        found, shuffled = (
            direction.is_only_an_order(NODES, lambda its=its: iter(its))
            for its in ([pairs], np.array_split(rng.permutation(pairs), pieces))
        )
    assert found == shuffled
    assert found == has_none if most > len(pairs) else found >= has_none


def test_the_cycles_of_a_large_directed_graph_are_found(monkeypatch):
    monkeypatch.setattr(direction, "MOST_SEARCHED_EDGES", 2000)
    pairs = np.random.default_rng(0).zipf(1.3, (200_000, 2)) % 50_000
    assert not direction.is_only_an_order(50_000, lambda: iter(np.array_split(pairs, 20)))
