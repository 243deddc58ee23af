"""With --like, an export that has no labels takes the run's training labels, split and folds."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from hopmill import known_nodes
from hopmill.bundle import Bundle
from pipeline.stages.ingest import writing
from pipeline.stages.neighbor2seq import label_count
from tests.support.commands import Hopmill, digests, ran
from tests.support.tables import Tables, by_id, ids_of, labels_by_id, manifest_of
from tests.test_like import QUICK, run, scores
from tests.test_own_defaults import WHOLE_CHUNKS, assert_label_hops_by_id

TWO_HOPS = {"neighbor2seq.label_hops": 2, "neighbor2seq.label_folds": 2} | WHOLE_CHUNKS
ANSWERS = ["label", "split"]


@pytest.fixture
def hopmill(tmp_path):
    return Hopmill(tmp_path / "root", is_plain=False)


def write(tables, folder, description="", suffix="csv"):
    tables.write(folder, suffix)
    if description:
        (folder / "dataset.yaml").write_text(description)
    return folder


def first_week(hopmill, tables, description="", settings=TWO_HOPS, suffix="csv"):
    hopmill.run(
        write(tables, hopmill.root.parent / "first", description, suffix), settings=settings
    )
    return hopmill.bundle("first")


def next_week(hopmill, tables, description="", like=None):
    """What the report says was carried."""
    raw = write(tables, hopmill.root.parent / "toy", description)
    report = run(hopmill, raw, "--like", like or hopmill.bundle("first"))
    return report["stages"]["ingest"]["reading"]["carried"]


def unlabelled(tables):
    return replace(tables, nodes=tables.nodes.drop(columns=ANSWERS))


def assert_same_inputs(hopmill):
    then, now = digests(hopmill.bundle("first")), digests(hopmill.bundle())
    assert {name for name in then if now[name] != then[name]} == {"labels.npy", "manifest.json"}
    then, now = Bundle(hopmill.bundle("first")), Bundle(hopmill.bundle())
    assert (now.manifest.task, now.manifest.classes) == (then.manifest.task, then.manifest.classes)
    is_train, labels = then.array("split") == 1, now.array("labels")
    np.testing.assert_array_equal(labels[is_train], then.array("labels")[is_train])
    np.testing.assert_array_equal(labels[~is_train], np.nan if now.manifest.is_regression else -1)


def assert_nothing_carried(hopmill):
    bundle = Bundle(hopmill.bundle())
    assert (bundle.manifest.label_hops, bundle.manifest.classes) == (0, [])


TASKS = {
    # The positive class, which comes second, is the first by its name.
    "binary": (lambda label: label.where(label == "cat", "dog"), "positive: cat"),
    "multiclass": (lambda label: label, "nodes: {label: label, split: split}"),
    "multilabel": (lambda label: label.replace("emu", "cat;emu"), "task: multilabel"),
    "regression": (lambda label: label.str[0].map(ord) + label.index / 7, "task: regression"),
}


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("columns", ["deleted", "empty"])
def test_an_unchanged_graph_gets_the_same_inputs(hopmill, tables, tmp_path, task, columns):
    convert, description = TASKS[task]
    tables.nodes["label"] = convert(tables.nodes.label)
    bundle = Bundle(first_week(hopmill, tables, description))
    assert bundle.manifest.task == task
    like = None
    if columns == "empty":  # By way of a run's folder, and not of the bundle.
        (like := tmp_path / "run").mkdir()
        (like / "settings.json").write_text('{"bundle": "gone", "bundle_checksums": {}}')
        (like / "preparation.json").write_text(bundle.preparation().model_dump_json())
        known_nodes.save_known_nodes(bundle, like / "known-nodes.parquet")
        tables.nodes[ANSWERS] = None
    said = next_week(hopmill, tables if like else unlabelled(tables), description, like)
    assert f"{len(bundle.labelled_rows(1))} training labels" in said
    assert_same_inputs(hopmill)


@pytest.mark.parametrize("stage", ["neighbor2seq", "ppr"])
def test_an_inductive_run_in_many_blocks_is_carried(hopmill, tables, stage):
    hopmill.stage = stage
    first_week(hopmill, tables, settings=TWO_HOPS | {"inductive": True, "store.chunk_bytes": 2048})
    next_week(hopmill, unlabelled(tables))
    assert_same_inputs(hopmill)
    assert hopmill.problems() == {}


def test_a_changed_graph_gets_the_hops_of_the_labels_that_are_left(
    hopmill, small_graph, tables, monkeypatch
):
    first = first_week(hopmill, tables, settings=WHOLE_CHUNKS)
    monkeypatch.setattr(label_count, "ALLOWED_BYTES", 0)  # The run's count holds even so.
    # A training node gives its place, and its edges, to a new node.
    ids, gone = ids_of(small_graph).astype(object), small_graph.splits["train"][0]
    ids[gone] = "new"
    graph = replace(
        small_graph, splits=small_graph.splits | {"train": small_graph.splits["train"][1:]}
    )
    said = next_week(hopmill, unlabelled(Tables.of(graph, ids, seed=1)))
    assert "New, and in no split: 1. Vanished: 1" in said
    assert_label_hops_by_id(hopmill.bundle(), graph, graph.labels == range(3), ids)
    np.testing.assert_array_equal(by_id(hopmill.bundle(), "split").loc[ids, 0], graph.split_codes)
    then, now = (
        by_id(b, "label_fold").loc[np.delete(ids, gone)] for b in (first, hopmill.bundle())
    )
    pd.testing.assert_frame_equal(now, then)


def test_ids_match_whether_they_are_integers_text_or_floats(hopmill, small_graph):
    ids = 7 * np.arange(small_graph.nodes) + 100
    first = first_week(hopmill, Tables.of(small_graph, ids), suffix="parquet")
    next_week(hopmill, unlabelled(Tables.of(small_graph, ids.astype(float), seed=1)))
    then, now = (by_id(bundle, "label_hop_2") for bundle in (first, hopmill.bundle()))
    np.testing.assert_allclose(now.loc[[f"{id_}.0" for id_ in ids]], then.loc[ids], rtol=1e-5)


def test_the_labels_go_to_the_predicted_type(hopmill, tables):
    description = """
    node_types: {tag: {}, user: {files: nodes.csv, label: label}}
    relations: {uses: {files: edges.csv, between: [user, tag]}}
    """
    first_week(hopmill, tables, description)
    next_week(hopmill, unlabelled(tables), description)
    assert_same_inputs(hopmill)


def counted(graph, first=0):
    tables = Tables.of(graph, np.arange(graph.nodes) + first)
    return replace(tables, nodes=tables.nodes.sort_values("id"))


@pytest.mark.parametrize("first", [0, 1])
def test_ids_that_count_are_trusted_while_their_edges_are_the_same(hopmill, small_graph, first):
    then = first_week(hopmill, tables := counted(small_graph, first))
    new = tables.nodes[:2].assign(id=[40 + first, 41 + first])
    nodes = pd.concat([tables.nodes, new]).sample(frac=1, random_state=0)
    edges = pd.concat(
        [tables.edges[::-1], pd.DataFrame([new.id.tolist()], columns=[*tables.edges])]
    )
    assert "no split: 2" in next_week(hopmill, unlabelled(Tables(nodes, edges)))
    expected = by_id(then, "label_hop_2")
    found = by_id(hopmill.bundle(), "label_hop_2").loc[expected.index]
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_ids_that_a_deleted_row_has_shifted_carry_nothing(hopmill, small_graph):
    first_week(hopmill, tables := counted(small_graph))
    edges = tables.edges[(tables.edges != 30).all(axis=1)]
    nodes = tables.nodes.query("id != 30").assign(id=range(39))
    said = next_week(hopmill, unlabelled(Tables(nodes, edges - (edges > 30))))
    assert "are not the run's. Give ids that stay with their nodes" in said
    assert_nothing_carried(hopmill)


def test_a_data_frames_index_counts_even_with_gaps(hopmill, small_graph):
    tables = Tables.of(small_graph, 3 * np.arange(40))
    tables.nodes = tables.nodes.rename(columns={"id": ""})
    first_week(hopmill, tables)
    said = next_week(hopmill, unlabelled(replace(tables, edges=tables.edges[20:])))
    assert "merely count" in said


@pytest.mark.parametrize("without_ids", ["run", "export"])
@pytest.mark.parametrize("first", [0, 1])
def test_nothing_is_carried_without_a_column_of_ids(hopmill, small_graph, without_ids, first):
    tables = counted(small_graph, first)
    rows = replace(tables, nodes=tables.nodes.drop(columns="id"))
    numbered = rows, f"nodes: {{id: none}}\nedges: {{first_id: {first}}}"
    then, now = (numbered, (tables, "")) if without_ids == "run" else ((tables, ""), numbered)
    first_week(hopmill, *then)
    assert f"nothing, as the {without_ids}" in next_week(hopmill, unlabelled(now[0]), now[1])
    assert_nothing_carried(hopmill)


@pytest.mark.parametrize("ids", ["names", "counting"])
def test_an_older_bundle_is_trusted_only_with_ids_that_do_not_count(hopmill, small_graph, ids):
    tables = Tables.of(small_graph) if ids == "names" else counted(small_graph)
    first = first_week(hopmill, tables)
    older = Bundle(first).manifest.model_copy(update={"numbering": None})
    (first / "manifest.json").write_text(older.sealed())
    said = next_week(hopmill, unlabelled(tables))
    assert said.startswith("nothing") == (ids == "counting")


def test_a_graph_that_shares_no_node_gets_no_label_hops(hopmill, small_graph, tables, toy):
    first_week(hopmill, tables)
    other = unlabelled(Tables.of(small_graph, [f"v{node}" for node in range(40)]))
    assert next_week(hopmill, other) == "nothing, as it shares no node with the run"
    assert_nothing_carried(hopmill)
    assert hopmill.problems() == {}
    said = hopmill.invoke("pipeline", "run", "--dataset", toy, "--like", hopmill.bundle("first"))
    assert "no label hops: no training node has a label" in said.output


def test_an_export_with_labels_uses_its_own(hopmill, tables):
    first_week(hopmill, tables)
    tables.nodes["label"] = np.roll(tables.nodes.label, 1)
    assert "labels of its own" in next_week(hopmill, tables)
    assert labels_by_id(hopmill.bundle()) == dict(tables.nodes[["id", "label"]].to_numpy())


def test_it_plans_resumes_and_is_stale_for_other_labels(hopmill, tables, toy, monkeypatch):
    like = "--like", first_week(hopmill, tables)
    assert run(hopmill, unlabelled(tables).write(toy), *like, command="plan")["stages"]
    with monkeypatch.context() as patch:
        patch.setattr(writing, "write_folds", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(hopmill, toy, *like)
    assert run(hopmill, toy, *like, command="status")["stages"]["ingest"]["state"] == "partial"
    run(hopmill, toy, *like)
    assert_same_inputs(hopmill)
    assert ran(run(hopmill, toy, *like)) == []

    (hopmill.store() / "ingest" / "folds" / "0").write_bytes(b"")
    assert hopmill.problems()
    run(hopmill, toy, *like)
    assert hopmill.problems() == {}

    tables.nodes["label"] = np.roll(tables.nodes.label, 1)
    first_week(hopmill, tables)
    assert run(hopmill, toy, *like, command="status")["stages"]["ingest"]["state"] == "stale"


def test_a_run_keeps_its_nodes_and_gives_the_same_scores(hopmill, tables, tmp_path, monkeypatch):
    monkeypatch.setattr(known_nodes, "GROUP_ROWS", 16)
    first, like = first_week(hopmill, tables), tmp_path / "run"
    hopmill.trainer("fit", "--model", "conv", "--out", like, settings=QUICK)
    hopmill.predict(tmp_path / "then.csv")
    kept = pd.read_parquet(file := like / "known-nodes.parquet")
    assert kept.id.tolist() == tables.nodes.id.tolist()
    np.testing.assert_array_equal(kept.label >= 0, tables.nodes.split == "train")

    first.rename(moved := tmp_path / "moved")
    next_week(hopmill, unlabelled(tables), like=like)
    hopmill.predict(tmp_path / "now.csv", "--bundle", hopmill.bundle())
    pd.testing.assert_series_equal(scores(tmp_path / "now.csv"), scores(tmp_path / "then.csv"))

    shutil.rmtree(hopmill.root / "toy")
    file.write_bytes(file.read_bytes()[:-20])
    assert "is damaged" in run(hopmill, tmp_path / "toy", "--like", like, status=2)

    file.unlink()  # As an older run, it then has only its bundle.
    preparation = json.loads((like / "preparation.json").read_text())
    del preparation["known_nodes"]
    (like / "preparation.json").write_text(json.dumps(preparation))
    assert "the run kept no ids" in next_week(hopmill, unlabelled(tables), like=like)
    moved.rename(first)
    next_week(hopmill, unlabelled(tables), like=like)
    assert manifest_of(hopmill.bundle())["own_tables"]
    assert_same_inputs(hopmill)
