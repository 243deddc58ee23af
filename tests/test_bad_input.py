"""A bad raw file is an error that names the file, the place and the cause. Nothing is done."""

import os
import shutil
import zipfile

import numpy as np
import pytest
import torch

from pipeline.sources.tables import text as text_files
from tests.support.graphs import edit_text, flip_byte, set_line
from tests.support.oracle import assert_bundle_matches
from tests.test_sources import zip_up


def features_with(word):
    return ",".join(["1"] * 7 + [word] + ["1"] * 32)


@pytest.mark.parametrize(
    ("file", "line", "text", "cause"),
    [
        ("raw/edge", 301, "5,120", "node 120 is outside 0..119"),
        ("raw/edge", 3, "-1,5", "node -1 is outside"),
        ("raw/edge", 3, "1,4294967297", "node 4294967297 is outside"),
        ("raw/edge", 3, "1,inf", "node inf is outside"),
        ("raw/edge", 3, "1.5,5", "1.5, and must be a whole number"),
        ("raw/edge", 3, "1,", "NaN or empty"),
        ("raw/edge", 399, "1,z", "'z' is not a plain number"),
        ("raw/edge", 1, "source,target", "no header"),
        ("raw/edge", 77, "1,2,3", "has 3 fields, and the table has 2"),
        ("raw/edge", 1, "1;2", "separated by commas"),
        ("raw/edge", 77, '"1,2', "a quote is not closed"),
        ("raw/edge", 401, "1,2", "one too many"),
        ("raw/node-feat", 90, features_with("nan"), "node 89's feature in column 7"),
        ("raw/node-feat", 90, features_with("-inf"), "-inf"),
        ("raw/node-feat", 90, features_with("1e39"), "fit float32"),
        ("raw/node-feat", 90, features_with(""), "NaN or empty"),
        ("raw/node-feat", 90, "1,2", "has 2 fields, and the table has 40"),
        ("raw/node-label", 8, "0.5", "the label is 0.5"),
        ("raw/node-label", 8, "-2", "the label is -2"),
        ("raw/node-label", 8, "1000000000", "from 0 to 99,999"),
        ("split/random/valid", 2, "120", "node 120 is outside"),
    ],
)
def test_a_bad_line_is_named(refused, raw, file, line, text, cause, monkeypatch):
    monkeypatch.setattr(text_files, "TEXT_BYTES", 1000)
    set_line(raw / f"{file}.csv.gz", line, text)
    refused(raw, f"{file}.csv.gz, line {line}", cause)


@pytest.mark.parametrize("text", ["5,120", "5,z"])
def test_line_numbers_count_blank_lines(refused, raw, text):
    edit_text(raw / "raw/edge.csv.gz", lambda content: b"\r\n \r\n" + content)
    set_line(raw / "raw/edge.csv.gz", 9, text)
    refused(raw, "edge.csv.gz, line 9")


@pytest.mark.parametrize("other", ["train", "test"])
def test_a_node_in_two_splits_or_twice_in_one(refused, graph, raw, other):
    node = graph.splits[other][0]
    set_line(raw / "split/random/test.csv.gz", 4, str(node))
    refused(raw, "test.csv.gz, line 4", f"node {node} is already in", f"{other}.csv.gz")


@pytest.mark.parametrize(("name", "rows"), [("edge", 399), ("node-feat", 119), ("node-label", 119)])
def test_a_file_short_of_its_last_line(refused, raw, name, rows):
    edit_text(raw / f"raw/{name}.csv.gz", lambda text: b"\n".join(text.splitlines()[:-1]))
    refused(raw, f"{name}.csv.gz ends after {rows} rows", "num-node-list.csv.gz")


def test_edges_in_a_graph_that_states_none(refused, raw):
    set_line(raw / "raw/num-edge-list.csv.gz", 1, "0")
    refused(raw, "edge.csv.gz, line 1 is one too many")


@pytest.mark.parametrize(
    "name",
    ["raw/edge.csv.gz", "raw/node-feat.csv.gz", "split/random/test.csv.gz", "raw/data.npz"],
)
def test_a_missing_or_cut_file_is_named_and_restoring_it_is_enough(
    hopmill, refused, graph, raw, name
):
    if name.endswith(".npz"):
        shutil.rmtree(raw)
        graph.write_binary(raw)
    content = (raw / name).read_bytes()
    (raw / name).unlink()
    refused(raw, f"{name} is missing")
    for size in (len(content) // 2, len(content) - 3):
        (raw / name).write_bytes(content[:size])
        refused(raw, f"{name} is cut off")
        assert hopmill.states(raw)["ingest"] != "done"
    (raw / name).write_bytes(content)
    hopmill.run(raw)
    assert_bundle_matches(hopmill.bundle(), graph)
    assert [path.name for path in hopmill.store().glob("ingest*")] == ["ingest"]


@pytest.mark.parametrize("compressed", [True, False])
@pytest.mark.parametrize("order", ["C", "F"])
def test_one_changed_byte_in_an_npz(refused, graph, tmp_path, order, compressed):
    raw = graph.write_binary(tmp_path / "toy", order, compressed)
    flip_byte(raw / "raw/data.npz", 15_001)
    refused(raw, "data.npz/node_feat.npy", "damaged")


def test_one_changed_byte_in_a_gzip(refused, raw):
    flip_byte(raw / "raw/node-feat.csv.gz", -6)
    refused(raw, "node-feat.csv.gz", "cut off or damaged (CRC")


def test_a_download_that_stopped_half_way(refused, raw, tmp_path):
    archive = zip_up(raw, tmp_path / "toy.zip")
    os.truncate(archive, archive.stat().st_size // 2)
    refused(archive, "toy.zip is cut off")


def test_an_array_short_of_its_last_100_bytes(refused, graph, tmp_path):
    npz = graph.write_binary(tmp_path / "toy") / "raw/data.npz"
    with zipfile.ZipFile(npz) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(npz, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content[:-100] if name == "node_feat.npy" else content)
    refused(tmp_path / "toy", "data.npz/node_feat.npy is cut off")


def spoil(array, index, value):
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("edge_index", lambda a: spoil(a, (1, 333), 500), "edge_index.npy, column 333: node 500"),
        ("edge_index", lambda a: a.T, "must have shape (2, edges)"),
        ("node_feat", lambda a: spoil(a, (70, 2), np.nan), "node_feat.npy, row 70"),
        ("node_feat", lambda a: a[:-1], "node_feat.npy has shape (119, 40)"),
        ("node_feat", lambda a: a[:, :0], "0 features"),
        ("node_feat", lambda a: a.astype(object), "must be a vector or a matrix of numbers"),
        ("node_feat", None, "data.npz has no array node_feat"),
        ("num_nodes_list", lambda a: [60, 60], "one graph"),
    ],
)
def test_an_inconsistent_npz(refused, graph, tmp_path, key, change, message):
    npz = graph.write_binary(tmp_path / "toy") / "raw/data.npz"
    arrays = dict(np.load(npz))
    original = arrays.pop(key)
    np.savez(npz, **arrays, **({key: change(original)} if change else {}))
    refused(tmp_path / "toy", message)


def test_a_multi_label_row_that_is_not_zeros_and_ones(refused, graph, tmp_path):
    graph.labels = spoil(np.zeros((graph.nodes, 4)), (9, 2), np.nan)
    refused(graph.write_csv(tmp_path / "toy"), "node-label.csv.gz, line 10", "column 2")


def test_unknown_endpoints_can_be_dropped_and_are_counted(hopmill, graph, raw):
    set_line(raw / "raw/edge.csv.gz", 3, "1,120")
    report = hopmill.run(raw, settings={"ingest.unknown_endpoints": "drop"})
    assert report["stages"]["ingest"]["dropped_edges"] == 1
    graph.edges = np.delete(graph.edges, 2, axis=0)
    assert_bundle_matches(hopmill.bundle(), graph)


@pytest.mark.parametrize(("shift", "cause"), [(1, "count from 1"), (40, "Many are")])
def test_dropping_is_not_advised_for_a_pattern(hopmill, graph, toy, shift, cause):
    graph.edges[0] = graph.nodes - 1
    graph.edges += shift
    message = hopmill.run(graph.write_binary(toy), status=2)
    assert cause in message
    assert "unknown_endpoints" not in message


def test_a_pickled_split_is_never_run(refused, raw, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"train": MakesAFolder()}, raw / "split/random/split_dict.pt")
    refused(raw, "Two files hold the same thing", "split_dict.pt", "train.csv.gz")
    (raw / "split/random/train.csv.gz").unlink()
    refused(raw, "split_dict.pt", "mkdir")
    assert not (tmp_path / "made").exists()


def test_two_splits_are_ambiguous(refused, raw):
    shutil.copytree(raw / "split/random", raw / "split/time")
    refused(raw, "holds several splits", "random", "time")


@pytest.mark.parametrize("name", ["node-label.csv", "data.npz"])
def test_a_file_in_two_forms_is_ambiguous(refused, raw, name):
    (raw / "raw" / name).touch()
    refused(raw, "Two files hold the same thing", name)


def test_what_is_no_dataset(refused, tmp_path):
    refused("ogbn-papers100m", "Did you mean ogbn-papers100M?")
    refused(tmp_path / "nowhere", "does not exist")
    refused("~nobody-by-this-name/graph", "does not exist")
    (tmp_path / "empty").mkdir()
    refused(tmp_path / "empty", "holds no dataset")
