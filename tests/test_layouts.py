"""The papers' datasets' layouts, Zarr groups, and real files as they were published."""

import json
import os
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr

from tests.support.commands import ran
from tests.support.graphs import (
    REAL_GRAPHS,
    SPLITS,
    Graph,
    random_graph,
    read_csv_graph,
    real_folder,
)
from tests.support.layouts import (
    write_graphsaint,
    write_planetoid,
    write_ppi,
    write_reddit,
    write_zarr,
)
from tests.support.oracle import assert_bundle_matches, assert_subgraphs_match
from tests.support.tables import assert_inspection_gives_the_same, by_id, manifest_of

OUTWARDS = {"csr.direction": "out"}
WHOLE_CHUNKS = {"store.chunk_bytes": "16MiB"}


def several_labels(graph):
    graph.labels = np.random.default_rng(0).integers(2, size=(graph.nodes, 5))
    return graph


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_graphsaint(hopmill, graph, toy, layout):
    graph = several_labels(graph) if layout == "csr" else graph
    hopmill.run(write_graphsaint(graph, toy, layout), settings=OUTWARDS)
    assert_bundle_matches(hopmill.bundle(), graph, "out")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("class_map.json", '{"0": 1, "1": ', "class_map.json is cut off"),
        ("class_map.json", '{"0": 1, "120": 1}', "'120' is not a node"),
        ("class_map.json", '{"0": [0, 1], "1": [1]}', "node 1 must be a list of 2"),
        ("class_map.json", '{"0": [0, 1], "1": [0.5, 1]}', "node 1 must be a list of 2"),
        ("role.json", '{"tr": [1], "te": [1]}', "node 1 is already in"),
        ("role.json", '{"tr": ["a"]}', "only numbers"),
        ("role.json", '{"train": [1]}', "lists no node"),
        ("feats.npy", None, "feats.npy is missing"),
    ],
)
def test_bad_graphsaint_files(refused, graph, toy, name, text, message):
    path = write_graphsaint(graph, toy) / name
    path.write_text(text) if text else path.unlink()
    refused(toy, message)


def test_reddit(hopmill, graph, toy):
    hopmill.run(write_reddit(graph, toy), settings=OUTWARDS)
    assert_bundle_matches(hopmill.bundle(), graph, "out")


def test_ppi(hopmill, toy):
    parts = [several_labels(random_graph(nodes, nodes, 60)) for nodes in (50, 20, 30)]
    starts = [0, 50, 70, 100]
    whole = Graph(
        np.vstack([part.edges + start for part, start in zip(parts, starts, strict=False)]),
        np.vstack([part.features for part in parts]),
        np.vstack([part.labels for part in parts]),
        {name: np.arange(*starts[at : at + 2]) for at, name in enumerate(SPLITS)},
    )
    hopmill.run(write_ppi(parts, toy))
    assert_bundle_matches(hopmill.bundle(), whole)


@pytest.fixture
def with_a_gap():
    """As in CiteSeer, a node among the test nodes has no features and no label."""
    graph = random_graph(0, nodes=530, features=3)
    test = np.array([529, 525, 528, 526])
    graph.splits = {"train": np.arange(20), "valid": np.arange(20, 520), "test": test}
    graph.features[527], graph.labels[527] = 0, np.nan
    return graph


def test_planetoid(hopmill, with_a_gap, toy):
    hopmill.run(write_planetoid(with_a_gap, toy), settings={"neighbor2seq.rows": "all"})
    assert_bundle_matches(hopmill.bundle(), with_a_gap, rows="all")


@pytest.mark.parametrize("part", ["allx", "graph"])
def test_a_planetoid_pickle_is_never_run(refused, with_a_gap, toy, tmp_path, part):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (write_planetoid(with_a_gap, toy) / f"ind.toy.{part}").write_bytes(pickle.dumps(MakesAFolder()))
    refused(toy, f"ind.toy.{part}", "mkdir")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("options", "in_place"),
    [
        ({"chunks": (120, 40)}, False),
        ({"chunks": (5, 40)}, True),
        ({"chunks": (16, 8)}, True),
        ({"chunks": (8, 8), "shards": (32, 40)}, True),
        ({"chunks": (16, 8), "zarr_format": 2}, True),
    ],
)
def test_zarr_is_read_in_place_where_its_chunks_allow(hopmill, graph, toy, options, in_place):
    both, large = ("--stage", "neighbor2seq", "--stage", "ppr"), {"store.keep_bytes": 0}
    report = hopmill.run(write_zarr(graph, toy, **options), *both, settings=large)
    assert_bundle_matches(hopmill.bundle(), graph, rows="all")
    assert_subgraphs_match(hopmill.bundle().with_name("subgraphs"), graph)
    assert report["stages"]["ingest"]["in_place"] == in_place
    assert any(hopmill.store().glob("ingest/features/[0-9]*")) != in_place

    graph.features[7, 7] = zarr.open_group(toy)["node_feat"][7, 7] = 9
    assert ran(hopmill.run(toy, settings=large)) == ["ingest", "neighbor2seq"]
    assert_bundle_matches(hopmill.bundle(), graph, rows="all")
    shutil.rmtree(toy)
    assert ran(hopmill.run("toy")) == []
    if in_place:
        assert "raw files again" in hopmill.run("toy", settings={"neighbor2seq.hops": 4}, status=2)


def test_a_zarr_group_may_lack_features_and_split(hopmill, graph, toy):
    for name in ("node_feat", "split"):
        shutil.rmtree(write_zarr(graph, toy) / name if name == "node_feat" else toy / name)
    hopmill.run(toy)
    assert by_id(hopmill.bundle(), "hop_0").shape == (120, 32)
    assert set(by_id(hopmill.bundle(), "split")[0]) == {1, 2, 3}


def test_a_zarr_codec_that_unpickles_is_refused(refused, graph, toy):
    path = write_zarr(graph, toy, zarr_format=2) / "node_feat" / ".zarray"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"filters": [{"id": "pickle"}]}))
    refused(toy, "node_feat", "the codec pickle")


def test_a_damaged_zarr_chunk(refused, graph, toy):
    os.truncate(write_zarr(graph, toy) / "node_feat/c/1/0", 50)
    refused(toy, "node_feat has a damaged chunk")


def published(name):
    if not (folder := REAL_GRAPHS.with_name("as-published") / name).is_dir():
        pytest.skip(f"the real graphs are not in {folder.parent}")
    return folder


def test_planetoids_cora_is_the_cora_in_ogbs_layout(hopmill):
    hopmill.run(published("planetoid-cora"), settings=WHOLE_CHUNKS)
    assert_bundle_matches(hopmill.bundle("planetoid-cora"), read_csv_graph(real_folder("cora")))


@pytest.mark.parametrize(
    ("name", "nodes", "pairs", "features", "classes", "least_score"),
    [
        ("cora-linqs", 2708, 5278, 1433, 7, 0.7),
        ("citeseer-linqs", 3312, 4536, 3703, 6, 0.6),
        ("facebook-pages", 22470, 170823, 32, 4, 0.4),
        ("humloc", 3106, 15978, 32 + 2 * (1 + 4 * 21), 14, 0.1),
        ("snap-gnutella08", 6301, 20777, 32, 0, None),
    ],
)
def test_each_published_graph_in_the_docs(
    hopmill, tmp_path, name, nodes, pairs, features, classes, least_score
):
    page = (Path(__file__).parents[1] / "docs" / "published-graphs.md").read_text()
    recipe = re.search(rf"```yaml\n# {name}/dataset.yaml\n(.*?)```", page, re.S)[1]
    (description := tmp_path / "toy.yaml").write_text(f"folder: {published(name)}\n{recipe}")
    report = hopmill.run(description, settings=WHOLE_CHUNKS)
    manifest = manifest_of(hopmill.bundle())
    assert (manifest["num_nodes"], report["stages"]["csr"]["entries"]) == (nodes, 2 * pairs)
    assert (len(manifest["feature_names"]), len(manifest["classes"])) == (features, classes)
    assert_inspection_gives_the_same(hopmill, description, settings=WHOLE_CHUNKS)
    if least_score is None:
        assert "has no labels" in hopmill.trainer("fit", status=2)
        return
    small = {"epochs": 3, "averaging": 0, "hidden": 64}
    assert hopmill.trainer("fit", settings=small)["test"] > least_score
    hopmill.predict(tmp_path / "out.parquet")
    assert list(pd.read_parquet(tmp_path / "out.parquet").id) == list(
        by_id(hopmill.bundle(), "split").index
    )
