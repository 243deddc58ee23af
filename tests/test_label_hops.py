"""Propagated training labels: against SciPy, and for leaks."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hopmill.bundle import Bundle
from pipeline.stages.neighbor2seq import step
from tests.support.commands import Hopmill, digests, ran, slabs_of
from tests.support.graphs import random_graph
from tests.support.oracle import adjacency, assert_bundle_matches, transition
from tests.test_resume import failing_after
from tests.test_trainer import predictions

TWO_HOPS = {"neighbor2seq.label_hops": 2}


@pytest.fixture
def graph():
    graph = random_graph(0, nodes=150, edges=500, features=5, classes=20, targets=120)
    graph.labels[graph.splits["train"][:3]] = np.nan
    return graph


def label_hops(path):
    """By node: (nodes, hops, classes + 1), with NaN where a node has no row."""
    bundle = Bundle(path)
    nodes, hops = bundle.array("node_index"), bundle.manifest.settings["neighbor2seq.label_hops"]
    rows = [bundle.hop_reader(f"label_hop_{hop + 1}")(np.arange(len(nodes))) for hop in range(hops)]
    found = np.full((bundle.manifest.num_nodes, hops, rows[0].shape[1]), np.nan)
    found[nodes] = np.stack(rows, axis=1)
    return found


def assert_label_hops_match(path, graph, rtol=1e-5):
    bundle, found = Bundle(path), label_hops(path)
    chosen = {key.split(".")[-1]: value for key, value in bundle.manifest.settings.items()}
    nodes, is_train = bundle.array("node_index"), graph.split_codes == 1
    fold_of = np.full(graph.nodes, -1)
    fold_of[nodes] = bundle.array("label_fold")
    np.testing.assert_array_equal(fold_of >= 0, is_train)
    columns = graph.labels if graph.labels.shape[1] > 1 else graph.labels == bundle.manifest.classes
    columns = np.nan_to_num(np.hstack([columns, ~np.isnan(graph.labels[:, :1])]).astype(float))

    for fold in np.unique(fold_of[nodes]):
        matrix = adjacency(graph, chosen["direction"])
        if chosen["inductive"] and fold >= 0:
            matrix = (matrix * is_train * is_train[:, None]).tocsr()
        step = transition(matrix, chosen["operator"], chosen["self_loops"])
        exact = columns * (is_train & (fold_of != fold))[:, None]
        exact *= 1 if fold < 0 else chosen["label_folds"] / (chosen["label_folds"] - 1)
        own = nodes[fold_of[nodes] == fold]
        for hop in range(chosen["label_hops"]):
            exact = step @ exact
            np.testing.assert_allclose(found[own, hop], exact[own], rtol=rtol)


@settings(max_examples=25)
@given(
    seed=st.integers(0, 99),
    classes=st.sampled_from([2, 3, 40]),
    is_multilabel=st.booleans(),
    chosen=st.fixed_dictionaries(
        {
            "inductive": st.booleans(),
            "csr.direction": st.sampled_from(["undirected", "in", "out"]),
            "neighbor2seq.hops": st.integers(0, 1),
            "neighbor2seq.label_hops": st.integers(1, 3),
            "neighbor2seq.label_folds": st.integers(2, 4),
            "neighbor2seq.operator": st.sampled_from(["walk", "symmetric", "mean"]),
            "neighbor2seq.self_loops": st.booleans(),
            "neighbor2seq.rows": st.sampled_from(["split", "all"]),
        }
    ),
)
def test_they_match_scipy(tmp_path_factory, seed, classes, is_multilabel, chosen):
    folder = tmp_path_factory.mktemp("labels")
    graph = random_graph(seed, nodes=70, edges=150, features=2, classes=classes, targets=45)
    graph.labels += classes == 2  # Two classes need not be 0 and 1.
    if is_multilabel:
        graph.labels = np.random.default_rng(seed).integers(2, size=(70, classes)).astype(float)
    graph.labels[graph.splits["train"][0]] = np.nan
    hopmill = Hopmill(folder / "root")
    with slabs_of(1 + seed % 2):
        hopmill.run(graph.write_binary(folder / "toy"), settings=chosen)
    assert_label_hops_match(hopmill.bundle(), graph)
    assert hopmill.problems() == {}


@pytest.mark.parametrize("inductive", [False, True])
def test_no_bit_of_a_row_depends_on_its_own_label_or_a_held_out_one(hopmill, graph, raw, inductive):
    chosen = {"neighbor2seq.label_hops": 3, "inductive": inductive}
    hopmill.run(raw, settings=chosen)
    before, held_out = label_hops(hopmill.bundle()), graph.split_codes != 1
    graph.labels[held_out] = (graph.labels[held_out] + 1) % 20
    hopmill.run(graph.write_csv(raw), settings=chosen)
    np.testing.assert_array_equal(label_hops(hopmill.bundle()), before)

    for node in graph.splits["train"][2:5]:  # The first of them had no label.
        graph.labels[node] = (np.nan_to_num(graph.labels[node]) + 1) % 20
        hopmill.run(graph.write_csv(raw), settings=chosen)
        after = label_hops(hopmill.bundle())
        np.testing.assert_array_equal(after[node], before[node])
        assert not np.array_equal(after, before, equal_nan=True)  # Its neighbours do see it.
        before = after


def test_adding_them_keeps_the_features_hops(hopmill, graph, raw):
    hopmill.run(raw)
    inode = (hopmill.bundle() / "hop_3.npy").stat().st_ino
    assert ran(hopmill.run(raw, settings=TWO_HOPS)) == ["neighbor2seq"]
    assert (hopmill.bundle() / "hop_3.npy").stat().st_ino == inode
    assert_bundle_matches(hopmill.bundle(), graph)
    assert_label_hops_match(hopmill.bundle(), graph)
    assert ran(hopmill.run(raw, settings=TWO_HOPS)) == []


@pytest.mark.parametrize("has_features", [False, True])
def test_a_failed_run_resumes_to_the_same_bundle(hopmill, raw, monkeypatch, has_features):
    hopmill.run(raw, "--name", "whole", settings=TWO_HOPS)
    if has_features:
        hopmill.run(raw)
    with monkeypatch.context() as patch:
        patch.setattr(
            step, "propagate", failing_after(12 if has_features else 35, step.propagate, OSError())
        )
        hopmill.run(raw, settings=TWO_HOPS, status=1)
    assert any("labels-" in path.name for path in hopmill.store().glob("*/receipts/*"))
    with slabs_of(1):
        assert hopmill.run(raw, settings=TWO_HOPS)["stages"]["neighbor2seq"]["units_reused"]
    assert digests(hopmill.bundle()) == digests(hopmill.bundle("whole"))


def test_a_damaged_file_is_rebuilt_from_freed_scratch(hopmill, raw):
    chosen = TWO_HOPS | {"store.keep_bytes": 0}
    hopmill.run(raw, settings=chosen)
    expected = digests(hopmill.bundle())
    (hopmill.bundle() / "label_hop_2.npy").unlink()
    hopmill.run(raw, settings=chosen)
    assert digests(hopmill.bundle()) == expected


def test_verify_finds_wrong_rows(hopmill, raw, monkeypatch):
    with monkeypatch.context() as patch:  # Unlabelled nodes then count as known.
        patch.setattr("hopmill.bundle.NO_LABEL", -5)
        hopmill.run(raw, settings=TWO_HOPS)
    assert hopmill.problems("toy", "--sample", 120)["bundles/hops/label_hop_2.npy"] == "wrong"


def test_float16_rounds_them_once(hopmill, graph, raw):
    hopmill.run(raw, settings={"neighbor2seq.label_hops": 7, "neighbor2seq.dtype": "float16"})
    assert Bundle(hopmill.bundle()).array("label_hop_7_exponent").any()
    assert_label_hops_match(hopmill.bundle(), graph, rtol=2**-10)
    assert hopmill.problems() == {}


def test_the_plan_counts_them(hopmill, raw):
    hopmill.run(raw, "--stage", "csr")
    plain, planned = (hopmill.pipeline("plan", raw, settings=s) for s in ({}, TWO_HOPS))
    assert planned["peak_disk_bytes"] - plain["peak_disk_bytes"] >= 2 * 120 * 21 * 4 * 2


def test_data_without_training_labels_is_refused(hopmill, graph, raw):
    graph.labels[:] = np.nan
    assert "needs training nodes" in hopmill.run(graph.write_csv(raw), settings=TWO_HOPS, status=2)


def test_they_carry_what_the_features_do_not_and_nothing_when_shuffled(hopmill, tmp_path):
    """The neighbours' labels are the only evidence. Shuffled, only a leak could score."""
    nodes, rng = 6000, np.random.default_rng(0)
    graph = random_graph(0, nodes, edges=5 * nodes, features=2, classes=3, targets=nodes)
    graph.edges[:, 1] += graph.edges[:, 0] % 3 - graph.edges[:, 1] % 3
    chosen = {"neighbor2seq.hops": 0, "neighbor2seq.label_hops": 3, "store.chunk_bytes": "1MB"}

    def scores(labels):
        graph.labels = labels[:, None].astype(float)
        hopmill.run(graph.write_binary(tmp_path / "toy"), settings=chosen)
        quick = {"label_hops": 3, "hidden": 16, "epochs": 12, "learning_rate": 0.01, "averaging": 0}
        result = hopmill.trainer("fit", "--model", "sign", settings=quick)
        history = json.loads((Path(result["run"]) / "seed-0" / "history.json").read_text())
        right = predictions(hopmill, tmp_path / "out.csv").sort_index()["prediction"] == labels
        return right[graph.splits["train"]].mean(), result["test"], history[-1]["train_loss"]

    assert min(scores(np.arange(nodes) % 3)[:2]) > 0.98
    train, test, last_loss = scores(rng.permutation(np.arange(nodes) % 3))
    assert max(train, test) < 1 / 3 + 0.06
    assert last_loss > np.log(3) - 0.02


def test_a_run_matches_another_bundles_label_hops_by_class(hopmill, tables, tmp_path):
    def predict(status=0, **changes):
        renamed = replace(tables, nodes=tables.nodes.assign(**changes))
        hopmill.run(renamed.write(tmp_path / "later"), settings=TWO_HOPS)
        said = hopmill.predict(
            tmp_path / "later.csv", "--bundle", hopmill.bundle("later"), status=status
        )
        return said if status else pd.read_csv(tmp_path / "later.csv").set_index("id")

    labels, is_train = tables.nodes["label"], tables.nodes["split"] == "train"
    tables.nodes["label"] = labels = labels.mask(~is_train & (labels == "cat"), "ant")
    hopmill.run(tables.write(tmp_path / "toy"), settings=TWO_HOPS)
    hopmill.trainer("fit", settings={"epochs": 2})
    expected = predictions(hopmill, tmp_path / "out.csv")
    # No training node is an ant, so without that class only the columns' places change.
    found = predict(label=labels.mask(labels == "ant"))
    pd.testing.assert_frame_equal(found.drop(columns="label"), expected.drop(columns="label"))
    assert "model has not: 'yak'" in predict(status=2, label=labels.replace("emu", "yak"))
    hopmill.run(tmp_path / "toy")
    refusal = hopmill.trainer("evaluate", "--bundle", hopmill.bundle(), status=2)
    assert "neighbor2seq.label_hops is 0, and the model reads 2. " in refusal


def test_the_disk_is_checked_again_once_the_classes_are_counted(hopmill, tmp_path, monkeypatch):
    raw = random_graph(0, nodes=3000, features=1, classes=3000, targets=3000).write_csv(
        tmp_path / "toy"
    )
    chosen = TWO_HOPS | {"store.chunk_bytes": "16MiB"}
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50 * 10**6))
    assert hopmill.pipeline("plan", raw, settings=chosen)["peak_disk_bytes"] < 50 * 10**6
    assert "of disk" in hopmill.run(raw, settings=chosen, status=2)
    assert hopmill.states(raw, settings=chosen)["neighbor2seq"] == "missing"
