"""A user's own tables, in each format and arrangement, give the graph that they hold."""

import decimal
import gzip
import json
import re
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.sources.tables import matrix, parquet, text
from pipeline.sources.tables.table import FileTable
from tests.support.commands import digests, ran
from tests.support.graphs import random_graph
from tests.support.layouts import write_graphsaint, write_zarr
from tests.support.tables import (
    Tables,
    assert_hops_by_id,
    assert_inspection_gives_the_same,
    assert_tables_match,
    by_id,
    ids_of,
    labels_by_id,
    manifest_of,
    write_files,
)
from tests.test_resume import failing_after
from tests.test_sources import zip_up


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(text, "TEXT_BYTES", 97)
    monkeypatch.setattr(parquet, "MAX_BATCH_ROWS", 7)
    monkeypatch.setattr(matrix, "PIECE_VALUES", 20)


def reading(report):
    return report["stages"]["ingest"]["reading"]


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("csv", {}),
        ("tsv", {"sep": "\t"}),
        ("csv.gz", {}),
        ("csv.bz2", {}),
        ("csv.xz", {}),
        ("csv.zip", {}),
        ("parquet", {"row_group_size": 23}),
        ("parquet", {"index": True, "compression": "zstd"}),
    ],
)
def test_each_format(hopmill, small_graph, tables, toy, suffix, options):
    hopmill.run(tables.write(toy, suffix, **options), settings={"csr.direction": "in"})
    assert_tables_match(hopmill.bundle(), small_graph, direction="in")
    assert list(by_id(hopmill.bundle(), "split").index) == list(tables.nodes.id)
    assert manifest_of(hopmill.bundle())["feature_names"] == ["f0", "f1", "f2"]


@pytest.mark.parametrize(("suffix", "codec"), [("zst", "zstd"), ("lz4", "lz4")])
def test_the_newer_compressions(hopmill, small_graph, tables, toy, suffix, codec):
    for path in list(tables.write(toy).iterdir()):
        with pa.CompressedOutputStream(f"{path}.{suffix}", codec) as packed:
            packed.write(path.read_bytes())
        path.unlink()
    hopmill.run(toy)
    assert_tables_match(hopmill.bundle(), small_graph)


def test_a_zip_of_the_folder(hopmill, small_graph, tables, toy, tmp_path):
    hopmill.run(zip_up(tables.write(toy), tmp_path / "toy.zip"))
    assert_tables_match(hopmill.bundle(), small_graph)


def test_one_graph_in_five_layouts_has_the_same_hops_for_each_id(hopmill, graph, tmp_path):
    numbers, names = np.arange(graph.nodes), ids_of(graph)
    for name, (raw, ids) in {
        "ogb": (graph.write_csv(tmp_path / "ogb"), numbers),
        "csv": (Tables.of(graph).write(tmp_path / "csv"), names),
        "parquet": (Tables.of(graph, numbers).write(tmp_path / "parquet", "parquet"), numbers),
        "zarr": (write_zarr(graph, tmp_path / "zarr"), numbers),
        "saint": (write_graphsaint(graph, tmp_path / "saint"), numbers),
    }.items():
        hopmill.run(raw, settings={"neighbor2seq.rows": "all"})
        assert_hops_by_id(hopmill.bundle(name), graph, ids)


def test_many_text_files(hopmill, small_graph, tables, toy):
    (tables.write(toy) / "edges.csv").unlink()
    (folder := toy / "Edges").mkdir()
    (folder / "part-0.csv").touch()
    tables.edges[:50].to_csv(folder / "part-1.csv", index=False)
    tables.edges[:0].to_csv(folder / "part-2.csv", index=False)
    tables.edges[50:60][["target", "source"]].to_csv(folder / "part-3.csv.gz", index=False)
    tables.edges[60:].to_csv(folder / "part-10.csv", index=False, header=False)
    hopmill.run(toy, settings={"csr.direction": "out"})
    assert_tables_match(hopmill.bundle(), small_graph, direction="out")


def test_parquet_as_spark_writes_it(hopmill, small_graph, tables, toy):
    small_graph.features[:, 0] = small_graph.features[:, 0].round(2)
    nodes = pa.Table.from_pandas(Tables.of(small_graph).nodes)
    cents = [decimal.Decimal(f"{value:.2f}") for value in nodes["f0"].to_pylist()]
    nodes = nodes.set_column(3, "f0", pa.array(cents, pa.decimal128(18, 2)))
    pq.write_to_dataset(nodes, toy / "nodes.parquet", partition_cols=["split", "label"])
    edges = tables.edges.assign(day=["2026-01-01 09:00", "2026-01-02 09:00"] * 75)
    edges.to_parquet(toy / "edges", partition_cols=["day"])
    for folder in toy.iterdir():
        write_files(folder, **{".part-0.crc": b"crc\0"})
        (folder / "_SUCCESS").touch()
    report = hopmill.run(toy)
    assert_tables_match(hopmill.bundle(), small_graph)
    assert "'day'" in reading(report)["left out"]


@pytest.mark.parametrize(("name", "cause"), [("_delta_log", "Delta"), ("_temporary", "finished")])
def test_a_folder_with_rows_that_do_not_count(refused, tables, toy, name, cause):
    (tables.write(toy / "edges") / name).mkdir()
    refused(toy, cause)


@pytest.mark.parametrize("form", ["parquet", "list", "array"])
def test_features_as_a_list_column(hopmill, small_graph, tables, toy, form):
    values = tables.nodes[["f1", "f2"]].to_numpy()
    tables.nodes = tables.nodes.drop(columns=["f1", "f2"])
    tables.nodes["vector"] = values.tolist() if form == "list" else list(values)
    hopmill.run(tables.write(toy, "parquet" if form == "parquet" else "csv"))
    assert_tables_match(hopmill.bundle(), small_graph)
    assert manifest_of(hopmill.bundle())["feature_names"] == ["f0", "vector[0]", "vector[1]"]


@pytest.mark.parametrize("order", ["C", "F"])
def test_features_as_an_array(hopmill, small_graph, tables, toy, order):
    features = tables.nodes[["f0", "f1", "f2"]].to_numpy()
    tables.nodes = tables.nodes[["id", "label", "split"]]
    np.save(tables.write(toy) / "features.npy", np.asarray(features, order=order))
    hopmill.run(toy)
    assert_tables_match(hopmill.bundle(), small_graph)


@pytest.mark.parametrize("transposed", [True, False])
def test_nothing_but_arrays(hopmill, small_graph, toy, transposed):
    toy.mkdir()
    np.save(toy / "edges.npy", small_graph.edges.T if transposed else small_graph.edges)
    np.save(toy / "features.npy", small_graph.features)
    np.save(toy / "labels.npy", small_graph.labels)
    np.save(toy / "split.npy", small_graph.split_codes)
    hopmill.run(toy)
    assert_hops_by_id(hopmill.bundle(), small_graph, np.arange(40))
    assert list(labels_by_id(hopmill.bundle()).values()) == list(small_graph.labels[:, 0])
    assert list(by_id(hopmill.bundle(), "split")[0]) == list(small_graph.split_codes)


@pytest.fixture
def scattered(tables, toy):
    """Each thing in a file of its own, in an order of its own, under names of its own."""
    nodes = tables.nodes.rename(columns={"id": "Account No", "label": "kind"})
    toy.mkdir()
    nodes[["f0", "Account No"]].assign(zip=1).to_csv(toy / "accounts.csv", index=False)
    nodes[["Account No", "f1", "f2"]][::-1].to_parquet(toy / "profile.parquet")
    nodes[["Account No", "kind"]].sort_values("kind").to_csv(
        toy / "kinds.tsv", sep="\t", index=False
    )
    for split, rows in nodes.groupby("split"):
        rows["Account No"].to_csv(toy / f"{split}.txt", index=False, header=False)
    edges = tables.edges.rename(columns={"source": "payer", "target": "payee"}).assign(note="paid")
    edges[:70].to_csv(toy / "payments-1.csv")
    edges[70:].to_csv(toy / "payments-2.csv")
    description = """
        nodes: {files: accounts.csv, id: account no, ignore: zip}
        edges: {files: payments-*.csv, source: payer, target: payee}
        features: {files: profile.parquet, id: 0}
        labels: kinds.tsv
        split: {train: train.txt, valid: valid.txt, test: test.txt}
        settings: {csr: {direction: in}}
    """
    return write_files(
        toy, dataset_yaml=description.replace("kinds.tsv", "{files: kinds.tsv, label: kind}")
    )


def test_separate_files_by_description(hopmill, small_graph, scattered):
    taken = reading(hopmill.run(scattered / "dataset.yaml"))
    assert_tables_match(hopmill.bundle(), small_graph, direction="in")
    assert taken["id"] == "column 'Account No' of accounts.csv"
    assert taken["label"] == (
        "column 'kind' of kinds.tsv, matched to the nodes by the ids in column 'Account No'; "
        "classes 'cat', 'dog', 'emu'"
    )
    assert "'zip'" in taken["left out"]
    assert "'note'" in taken["left out"]
    assert ran(hopmill.run(scattered)) == []
    shutil.rmtree(scattered)
    assert ran(hopmill.run("toy")) == []


def test_separate_files_by_their_printed_schema(hopmill, scattered):
    hopmill.run(scattered)
    printed = assert_inspection_gives_the_same(hopmill, scattered)
    assert printed["nodes"]["ignore"] == ["zip"]
    assert printed["settings"] == {"csr": {"direction": "in"}}


def test_a_description_may_be_apart_from_its_files(hopmill, small_graph, tables, tmp_path):
    tables.write(tmp_path / "exports")
    hopmill.run(write_files(tmp_path, toy_yaml="folder: exports") / "toy.yaml")
    assert_tables_match(hopmill.bundle(), small_graph)


@pytest.mark.parametrize("has_nodes", [True, False])
def test_ingest_goes_on_from_any_read(hopmill, tables, scattered, tmp_path, monkeypatch, has_nodes):
    raw = scattered if has_nodes else Tables(None, tables.edges).write(tmp_path / "edges" / "toy")
    hopmill.run(raw, "--name", "calm")
    for reads in (1, 2, 3, 3):
        with monkeypatch.context() as patch:
            patch.setattr(FileTable, "read", failing_after(reads, FileTable.read, OSError()))
            hopmill.run(raw, "--workers", 1, status=1)
    assert hopmill.run(raw)["stages"]["ingest"]["units_reused"] > 7
    assert digests(hopmill.bundle()) == digests(hopmill.bundle("calm"))


@pytest.mark.parametrize("chunk", ["ids-text/1", "ids-lengths/0", "features/0.0", "labels/0"])
@pytest.mark.parametrize("has_nodes", [True, False])
def test_damage_is_repaired(hopmill, tables, scattered, tmp_path, chunk, has_nodes):
    raw = scattered if has_nodes else Tables(None, tables.edges).write(tmp_path / "edges" / "toy")
    hopmill.run(raw)
    expected = digests(hopmill.bundle())
    shutil.rmtree(hopmill.bundle())
    (hopmill.store() / "ingest" / chunk).write_bytes(b"?")
    hopmill.run(raw)
    assert digests(hopmill.bundle()) == expected


def test_a_pandas_index_is_an_id_only_where_that_is_clear(hopmill, refused, small_graph, tmp_path):
    for name, ids in {"numbers": np.arange(40), "words": ids_of(small_graph)}.items():
        tables = Tables.of(small_graph, ids)
        labels = tables.nodes.pop("label")
        labels.to_csv(tables.write(tmp_path / name) / "labels.csv")
    refused(tmp_path / "numbers", "labels.csv: the index could hold ids, or number the rows")
    hopmill.run(tmp_path / "words")
    assert_tables_match(hopmill.bundle("words"), small_graph)


def test_ids_that_pandas_keeps_as_a_range(hopmill, small_graph, toy):
    tables = Tables.of(small_graph, ids := np.arange(1, 41))
    labels = tables.nodes.sort_values("id")[["label"]].set_axis(pd.RangeIndex(1, 41, name="id"))
    tables.nodes = tables.nodes.drop(columns="label")
    labels.to_parquet(tables.write(toy, "parquet") / "labels.parquet")
    hopmill.run(toy)
    assert_tables_match(hopmill.bundle(), small_graph, ids)


def test_what_is_neither_label_nor_feature_is_left_out_and_named(hopmill, small_graph, tables, toy):
    labels = pd.DataFrame({"id": tables.nodes.id, "kind": tables.nodes.pop("label")})
    tables.nodes["account"] = [f"{row:05}" for row in range(40)]
    tables.nodes["notes"] = None
    tables.write(toy, "parquet")
    labels.assign(batch=[0, 1] * 20).to_parquet(toy / "labels", partition_cols=["batch"])
    (toy / "splits.csv").touch()
    left_out = reading(hopmill.run(toy))["left out"]
    assert_tables_match(hopmill.bundle(), small_graph)
    assert all(name in left_out for name in ("account", "notes", "batch", "splits.csv"))


def test_masks_as_the_split(hopmill, small_graph, tables, toy):
    split = tables.nodes.pop("split")
    for name, column in {"train": "train_mask", "valid": "val_mask", "test": "test_mask"}.items():
        tables.nodes[column] = split == name
    hopmill.run(tables.write(toy))
    assert_tables_match(hopmill.bundle(), small_graph)


def test_the_run_says_what_it_took_and_left(hopmill, toy):
    write_files(
        toy,
        nodes_csv="ID,name,joined,age,Label\na,Ann,2020-01-02,30,ok\nb,Bo,2021-03-04,41,fraud\n"
        "c,Cy,2021-03-05,52,ok\nd,Di,2022-01-01,63,\n",
        edges_csv="source,target,amount\na,b,1\na,b,2\nb,a,3\nc,c,4\n\nb,c,5\n",
    )
    said = hopmill.invoke("pipeline", "run", "--dataset", toy, "--stage", "csr").stderr
    for part in (
        "4 nodes, 5 edges, 12 features, 2 classes, 1 node without a label",
        "column 'ID' of nodes.csv",
        "column 'Label' of nodes.csv; classes 'ok', 'fraud', of which 'fraud' is the positive",
        "features: column 'age' of nodes.csv",
        "dates:    column 'joined' of nodes.csv",
        "with statistics of 'amount'",
        "left out: column 'name' of nodes.csv",
        "random split can overstate the score",
        "1 blank line in edges.csv",
        "2 repeated edges merged, 1 self loop removed",
    ):
        assert part in said
    assert re.search(r"\ntoy +4 +5 +12 ", hopmill.invoke("pipeline", "datasets").stdout)


def test_a_node_keeps_its_split_and_random_features_in_the_next_export(hopmill, tmp_path):
    edges = Tables.of(random_graph(0, nodes=2000, edges=5000)).edges
    weeks = {"old": edges[:4000], "new": edges[500:][::-1]}
    for name, rows in weeks.items():
        hopmill.run(
            Tables(None, rows).write(tmp_path / name), settings={"store.chunk_bytes": "64KiB"}
        )
        assert set(by_id(hopmill.bundle(name), "split").index) == {*rows.source, *rows.target}
    hopmill.run(
        tmp_path / "old",
        "--name",
        "seed",
        settings={"store.chunk_bytes": "64KiB", "ingest.seed": 1},
    )
    for file in ("split", "hop_0"):
        old, new, seed = (by_id(hopmill.bundle(name), file) for name in (*weeks, "seed"))
        both = old.index.intersection(new.index)
        assert len(both) > 1800
        pd.testing.assert_frame_equal(old.loc[both], new.loc[both])
        assert (old != seed).to_numpy().mean() > 0.4
    np.testing.assert_allclose(np.cov(old.T), np.eye(32), atol=0.12)
    shares = by_id(hopmill.bundle("old"), "split")[0].value_counts(normalize=True).sort_index()
    np.testing.assert_allclose(shares, [0.6, 0.2, 0.2], atol=0.04)


def test_a_split_without_valid_nodes_gets_some_from_train(hopmill, tables, toy):
    tables.nodes["split"] = ["train"] * 30 + ["test"] * 10
    assert "no valid nodes" in reading(hopmill.run(tables.write(toy)))["split"]
    split = by_id(hopmill.bundle(), "split")[0]
    assert (set(split[:30]), set(split[30:])) == ({1, 2}, {3})


def test_counts_of_rows_as_features(hopmill, tables, toy):
    hopmill.run(tables.write(toy), settings={"ingest.edge_counts": True})
    stored = by_id(hopmill.bundle(), "hop_0")
    for column, end in ((3, "target"), (4, "source")):
        expected = tables.edges[end].value_counts().reindex(stored.index, fill_value=0)
        np.testing.assert_array_equal(stored[column], expected)
    assert manifest_of(hopmill.bundle())["feature_names"][3:] == ["incoming_rows", "outgoing_rows"]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("fill", ["mean", -2.5])
def test_missing_values_are_filled_by_a_setting(hopmill, tables, toy, fill, suffix):
    nodes = tables.nodes
    nodes.loc[::3, "f1"] = None
    report = hopmill.run(tables.write(toy, suffix), settings={"ingest.missing_features": fill})
    expected = nodes.f1.fillna(nodes.f1[nodes.split == "train"].mean() if fill == "mean" else fill)
    np.testing.assert_allclose(by_id(hopmill.bundle(), "hop_0")[1], expected, rtol=1e-6)
    assert "14 missing" in reading(report)["features"]


def labelled(toy, cells, description=""):
    nodes = pd.DataFrame({"id": list("abcd"), "label": cells})
    Tables(nodes, pd.DataFrame({"source": ["a"], "target": ["b"]})).write(toy)
    return write_files(toy, dataset_yaml=description)


@pytest.mark.parametrize(
    ("cells", "description", "classes", "expected"),
    [
        (["10", "2", "", "2.0"], "", [2, 10], [10, 2, None, 2]),
        (["1", "0", "NA", "unknown"], "", [0, 1], [1, 0, None, None]),
        (["-1", "1", "1", ""], "", [-1, 1], [-1, 1, 1, None]),
        (["-1", "0", "1", "2"], "", [0, 1, 2], [None, 0, 1, 2]),
        (["-1", "0", "1", "1"], "unlabelled: []", [-1, 0, 1], [-1, 0, 1, 1]),
        (["-1.0", "0", "1", "1"], "unlabelled: -1", [0, 1], [None, 0, 1, 1]),
        (["007", "7", "7", ""], "", ["7", "007"], ["007", "7", "7", None]),
        (["True", "True", "False", "nan"], "", ["False", "True"], ["True", "True", "False", None]),
        (["a", "A", "A", ""], "labels_as_written: true", ["A", "a"], ["a", "A", "A", None]),
        (["x", "y", "y", "y"], "positive: y", ["x", "y"], ["x", "y", "y", "y"]),
        (["NA", "EU", "AS", ""], "unlabelled: []", ["AS", "EU", "NA"], ["NA", "EU", "AS", None]),
        (["x; y", "z", "z", ""], "", ["z", "x; y"], ["x; y", "z", "z", None]),
        (["x; y", "y", "z;x", ""], "", ["x", "y", "z"], [["x", "y"], ["y"], ["x", "z"], None]),
        (["1|2", "2", "", ""], "", [1, 2], [[1, 2], [2], None, None]),
        (["x,y", "z", "", ""], "label_separator: ','", [*"xyz"], [["x", "y"], ["z"], None, None]),
        (["['x', \"y'\"]", "['x']", "[]", ""], "", ["x", "y'"], [["x", "y'"], ["x"], None, None]),
    ],
)
def test_what_labels_mean(hopmill, toy, cells, description, classes, expected):
    hopmill.run(labelled(toy, cells, description))
    assert manifest_of(hopmill.bundle())["classes"] == classes
    assert list(labels_by_id(hopmill.bundle()).values()) == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["x", "", "x", ""], "line 2: every label in column 'label' of nodes.csv is of this one"),
        (["EU", "AS", "NA", ""], "line 4: the label 'NA' could be a class, or mean that there is"),
        (["[0, 1]", "[1, 0]", "", ""], "line 2: the label is a list of zeros and ones"),
        (["ok", "fraud", "Fraud.", "fraud"], "line 4: the label 'Fraud.' looks like another"),
        (["0.5", "1", "0.25", ""], "line 2: the label '0.5' looks like a measurement"),
        (["x", "y", "x,y", ""], "line 4: the label 'x,y' looks like several"),
        (["0", "-1", "1", "1"], "line 3: the label '-1' could be a class"),
        (["[0, 1, 0]", "[1, 1, 0]", "", ""], "line 2: the label is a list of zeros and ones"),
    ],
)
def test_labels_that_cannot_be_used(refused, toy, cells, message):
    refused(labelled(toy, cells), message)


def test_several_labels_as_a_list_or_as_columns(hopmill, tables, tmp_path):
    marks = pd.DataFrame(np.random.default_rng(0).integers(2, size=(40, 3)), columns=[*"xyz"])
    marks["x"] |= marks.sum(axis=1) == 0
    tables.nodes["label"] = [list(marks.columns[row > 0]) for row in marks.to_numpy()]
    expected = dict(zip(tables.nodes.id, tables.nodes.label, strict=True))
    hopmill.run(tables.write(tmp_path / "lists", "parquet"))
    tables.nodes = tables.nodes.drop(columns="label").join(marks)
    hopmill.run(
        write_files(tables.write(tmp_path / "columns"), dataset_yaml="nodes: {label: [x, y, z]}")
    )
    for name in ("lists", "columns"):
        assert labels_by_id(hopmill.bundle(name)) == expected
        assert manifest_of(hopmill.bundle(name))["feature_names"] == ["f0", "f1", "f2"]


@pytest.mark.parametrize("inductive", [False, True])
def test_new_labels_keep_the_csr_and_the_partition(subgraphs, tables, toy, inductive):
    tables.nodes = tables.nodes.drop(columns="split")
    subgraphs.run(tables.write(toy), settings={"inductive": inductive})
    tables.nodes.loc[::2, "label"] = None
    tables.nodes.loc[1, "label"] = "a new class"
    assert ran(subgraphs.run(tables.write(toy), settings={"inductive": inductive})) == [
        "ingest",
        "ppr",
    ]
    assert labels_by_id(subgraphs.bundle())[tables.nodes.id[1]] == "a new class"


def test_own_tables_never_get_a_published_datasets_settings(hopmill, tables, tmp_path):
    settings = hopmill.run(tables.write(tmp_path / "flickr"))["settings"]
    assert (settings["inductive"], settings["neighbor2seq.hops"]) == (False, 3)


def test_a_column_name_is_never_run(hopmill, small_graph, tables, toy):
    name = "x\"); COPY (SELECT 1) TO 'made.csv'; DROP TABLE nodes; --"
    tables.nodes = tables.nodes.rename(columns={"f1": name, "id": "id'--"})
    description = json.dumps({"nodes": {"id": "id'--", "features": ["f0", name, "f2"]}})
    hopmill.run(write_files(tables.write(toy), dataset_yaml=description))
    assert_tables_match(hopmill.bundle(), small_graph)
    assert manifest_of(hopmill.bundle())["feature_names"][1] == name


def test_a_file_of_edges_is_a_dataset(hopmill, tmp_path):
    (tmp_path / "toy.txt.gz").write_bytes(gzip.compress(b"# A graph\n5 6\n6  7 \n"))
    hopmill.run(tmp_path / "toy.txt.gz")
    assert by_id(hopmill.bundle(), "degree")[0].to_dict() == {"5": 1, "6": 2, "7": 1}


def test_a_synthetic_graph_written_as_parquet_is_the_same_graph(hopmill, toy):
    dataset = "synthetic:demo,nodes=200,targets=50"
    hopmill.invoke("pipeline", "generate", dataset, toy, "--layout", "parquet")
    hopmill.run(toy, settings={"neighbor2seq.rows": "split"})
    hopmill.run(dataset, "--name", "direct")
    for name in ("hop_3", "split"):
        direct = by_id(hopmill.bundle("direct"), name)
        pd.testing.assert_frame_equal(by_id(hopmill.bundle(), name), direct)
    assert labels_by_id(hopmill.bundle()) == labels_by_id(hopmill.bundle("direct"))
