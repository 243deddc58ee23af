"""What a user's own tables get with no setting: label hops, the mean, and the edges' counts."""

import shutil

import numpy as np
import pytest

from hopmill.bundle import Bundle
from pipeline.stages.neighbor2seq import label_count
from tests.support.commands import Hopmill, digests
from tests.support.graphs import Graph
from tests.support.layouts import write_zarr
from tests.support.oracle import adjacency, transition
from tests.support.tables import Tables, by_id, ids_of
from tests.test_fixtures import ARCHIVE

WHOLE_CHUNKS = {"store.chunk_bytes": "16MiB"}


@pytest.fixture
def hopmill(tmp_path):
    return Hopmill(tmp_path / "root", is_plain=False)


def made(hopmill, raw, **settings):
    report = hopmill.run(raw, settings=WHOLE_CHUNKS | settings)
    return report["stages"]["neighbor2seq"], Bundle(hopmill.bundle()).manifest


def assert_label_hops_by_id(bundle, graph, columns, ids):
    """`columns` are each node's label hop 0, without the ones, if it were known."""
    step = transition(adjacency(graph, "undirected"), "mean", self_loops=True)
    folds = by_id(bundle, "label_fold").loc[ids, 0].to_numpy()
    np.testing.assert_array_equal(folds >= 0, graph.split_codes == 1)
    stored = [by_id(bundle, f"label_hop_{hop}").loc[ids].to_numpy() for hop in range(1, 11)]
    for fold in np.unique(folds):
        is_known = (folds >= 0) & (folds != fold)
        exact = np.column_stack([columns, np.ones(len(ids))]) * is_known[:, None]
        exact *= 1 if fold < 0 else 5 / 4
        for hop in stored:
            exact = step @ exact
            np.testing.assert_allclose(hop[folds == fold], exact[folds == fold], rtol=1e-5)


def test_the_default_bundle_matches_scipy(hopmill, small_graph, tables, toy):
    _, manifest = made(hopmill, tables.write(toy))
    assert (manifest.own_tables, manifest.label_hops) == (True, 10)
    assert manifest.settings["neighbor2seq.label_hops"] == "auto"
    ids = ids_of(small_graph)
    assert_label_hops_by_id(hopmill.bundle(), small_graph, small_graph.labels == range(3), ids)

    assert manifest.feature_names[3:] == ["edges.in.count", "edges.out.count"]
    counts = [np.bincount(small_graph.edges[:, end], minlength=len(ids)) for end in (1, 0)]
    exact = np.column_stack([small_graph.features, *np.arcsinh(counts)])
    step = transition(adjacency(small_graph, "undirected"), "mean", self_loops=True)
    for hop in range(4):
        np.testing.assert_allclose(by_id(hopmill.bundle(), f"hop_{hop}").loc[ids], exact, atol=1e-5)
        exact = step @ exact
    assert hopmill.problems() == {}


def test_shuffling_the_held_out_labels_changes_no_input(hopmill, tables, toy):
    made(hopmill, tables.write(toy))
    before, nodes = digests(hopmill.bundle()), tables.nodes
    is_held_out = nodes.split != "train"
    nodes.loc[is_held_out, "label"] = np.roll(nodes.label[is_held_out], 1)
    shutil.rmtree(hopmill.root)
    made(hopmill, tables.write(toy))
    changed = {name for name, digest in digests(hopmill.bundle()).items() if before[name] != digest}
    assert changed == {"labels.npy", "manifest.json"}


@pytest.mark.parametrize(
    ("limit", "hops", "words"),
    [("ADDITIONS", 4, "more would take too long"), ("BYTES", 1, "they would take too much disk")],
)
def test_only_the_affordable_label_hops_are_taken(
    hopmill, small_graph, tables, toy, monkeypatch, limit, hops, words
):
    entries = adjacency(small_graph, "undirected").nnz
    of_one = {"ADDITIONS": 6 * (entries + 40) * 16, "BYTES": 40 * 4 * 4}[limit]
    monkeypatch.setattr(label_count, f"ALLOWED_{limit}", (hops + 0.5) * of_one)
    monkeypatch.setattr(label_count, "TIMES_THE_FEATURES", 0)
    report, manifest = made(hopmill, tables.write(toy))
    assert report["label_hops"] == manifest.label_hops == (hops if hops > 1 else 0)
    assert words in report["label_hops_reason"]


@pytest.mark.parametrize("labels", ["no column", "only held out"])
def test_without_training_labels_there_are_no_label_hops(hopmill, tables, toy, labels):
    if labels == "no column":
        del tables.nodes["label"]
    else:
        tables.nodes.loc[tables.nodes.split == "train", "label"] = None
    hopmill.pipeline("plan", tables.write(toy))
    report, manifest = made(hopmill, toy)
    assert (manifest.label_hops, report["label_hops_reason"]) == (0, "no training node has a label")
    assert "needs training" in hopmill.run(toy, settings={"neighbor2seq.label_hops": 2}, status=2)


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        ({"ingest.encode": False}, []),
        ({"ingest.edge_counts": False}, []),
        ({"ingest.edge_counts": True}, ["incoming_rows", "outgoing_rows"]),
    ],
)
def test_a_setting_decides_the_counts(hopmill, tables, toy, settings, counts):
    _, manifest = made(hopmill, tables.write(toy), **settings, **{"neighbor2seq.label_hops": 0})
    assert manifest.feature_names == ["f0", "f1", "f2", *counts]


def test_edges_with_statistics_are_counted_once(hopmill, small_graph, toy):
    tables = Tables.of(small_graph)
    tables.edges["amount"] = 1.5
    _, manifest = made(hopmill, tables.write(toy), **{"neighbor2seq.label_hops": 0})
    counts = [name for name in manifest.feature_names if name.endswith(("count", "rows"))]
    assert counts == ["edges.in.count", "edges.out.count"]


def assert_plain(manifest):
    found = [manifest.settings[key] for key in ("neighbor2seq.operator", "ingest.edge_counts")]
    assert (found, manifest.label_hops) == (["walk", False], 0)


@pytest.mark.parametrize("write", [Graph.write_csv, write_zarr])
def test_other_layouts_keep_their_plain_defaults(hopmill, small_graph, toy, write):
    _, manifest = made(hopmill, write(small_graph, toy))
    assert_plain(manifest)
    assert not manifest.own_tables


def test_a_released_store_keeps_its_defaults_until_its_files_change(hopmill):
    shutil.unpack_archive(ARCHIVE, hopmill.root)
    hopmill.run("tiny", settings=WHOLE_CHUNKS)
    assert_plain(Bundle(hopmill.bundle("tiny")).manifest)
    with (hopmill.root / "tiny" / "raw" / "edges.csv").open("a") as file:
        file.write("\n")
    hopmill.run("tiny", settings=WHOLE_CHUNKS)
    assert Bundle(hopmill.bundle("tiny")).manifest.label_hops == 10
